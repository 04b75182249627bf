"""Mixed into the workers of `vllm serve`."""

import json
import os
from pathlib import Path

from model_patches import paths

if "NCCL_HOSTID" in os.environ:  # Two ranks share a card.
    from vllm.distributed.device_communicators import flashinfer_all_reduce
    from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary

    flashinfer_all_reduce._fi_ar_workspace_failed = True  # Its kernels need both to run at once.
    # Only sleep calls these. Without them, as in torch 2.11's NCCL, PyNCCL would turn itself off.
    _UNUSED = "ncclCommSuspend", "ncclCommResume"
    NCCLLibrary.exported_functions = [
        function for function in NCCLLibrary.exported_functions if function.name not in _UNUSED
    ]


class WorkerProbe:
    def write_paths_taken(self, folder):
        """To a file, since the server passes on the reply of one data-parallel rank alone."""
        from vllm.distributed import get_pp_group, get_tp_group

        names = [name for _, name in paths.taken]
        for group in get_tp_group(), get_pp_group():
            pynccl = getattr(group.device_communicator, "pynccl_comm", None)
            names += ["PyNCCL"] if pynccl and not pynccl.disabled else []
        Path(folder, str(os.getpid())).write_text(json.dumps(names))
