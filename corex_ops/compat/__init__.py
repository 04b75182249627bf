"""The modules and bridges that CoreX deployments call, as adapters over our ops.

Each imports even without the kernel library, whose absence then shows in the first call.
See docs/modules.md.
"""

import sys
from typing import TYPE_CHECKING, Any

from corex_ops.compat import _attention, _gdn, _kv_transfer, _layers, _moe  # noqa: F401
from corex_ops.compat._adapter import BUILT

MODULES = tuple(sorted(BUILT))

globals().update(BUILT)
sys.modules.update({module.__name__: module for module in BUILT.values()})

if TYPE_CHECKING:  # which cannot see the modules

    def __getattr__(name: str) -> Any: ...
