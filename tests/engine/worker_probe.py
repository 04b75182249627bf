"""Mixed into the workers of `vllm serve`."""

import json
import os
from pathlib import Path

from model_patches import paths


class WorkerProbe:
    def write_paths_taken(self, folder):
        """To a file, since the server passes on the reply of one data-parallel rank alone."""
        Path(folder, str(os.getpid())).write_text(json.dumps([name for _, name in paths.taken]))
