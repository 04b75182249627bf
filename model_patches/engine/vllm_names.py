"""Makes `from vllm import corex_moe_topk_softmax` give our module, without writing any file."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# Only a name that starts so is worth loading the kernels for.
_PREFIXES = ("vllm.corex_", "vllm.ix_")


class _Finder(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Any = None, *_: object, **__: object
    ) -> ModuleSpec | None:
        if not fullname.startswith(_PREFIXES):
            return None
        from corex_ops._library import LOAD_ERROR
        from corex_ops.compat import MODULES

        if LOAD_ERROR and PathFinder.find_spec(fullname, path):
            return None  # That file may work, and ours cannot.
        return ModuleSpec(fullname, self) if fullname.removeprefix("vllm.") in MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        sys.modules[name] = import_module(f"corex_ops.compat.{name.removeprefix('vllm.')}")


_FINDER = _Finder()


def provide() -> None:
    """Ours come before files of the same names. A module that is already imported stays."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
