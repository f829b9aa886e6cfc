"""CUTLASS GEMM kernels as a PyTorch op. Importing this registers `torch.ops.cutlass_ops.gemm`."""

import pkgutil

# In a source folder this package hides the installed one, which holds the compiled module.
__path__ = pkgutil.extend_path(__path__, __name__)

from . import _fake, _rules, nn, tiles  # noqa: F401
from ._configure import configure
from ._explain import Explanation, Plan, explain
from ._gemm import gemm
from ._layers import linear, mlp, ops_to_save
from ._menu import Kernel, kernels
from ._routing import Route, disable, enable, enabled, routed
from ._tune import Tuned, tune
from ._tuning import load_tuning, unload_tuning

__version__ = "0.1.0"
__all__ = [
    "Explanation",
    "Kernel",
    "Plan",
    "Route",
    "Tuned",
    "configure",
    "disable",
    "enable",
    "enabled",
    "explain",
    "gemm",
    "kernels",
    "linear",
    "load_tuning",
    "mlp",
    "nn",
    "ops_to_save",
    "routed",
    "tiles",
    "tune",
    "unload_tuning",
]
