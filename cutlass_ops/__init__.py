"""CUTLASS GEMM kernels as a PyTorch op. Importing this registers `torch.ops.cutlass_ops.gemm`."""

import pkgutil

# In a source folder this package hides the installed one, which holds the compiled module.
__path__ = pkgutil.extend_path(__path__, __name__)

from . import _rules, nn, tiles  # noqa: F401
from ._configure import configure
from ._layers.cross_entropy import linear_cross_entropy
from ._layers.divergence import linear_divergence
from ._layers.experts import experts
from ._layers.linear import linear
from ._layers.logprobs import TokenLogprobs, token_logprobs
from ._layers.mlp import gated_mlp, mlp
from ._models.optimize import optimize
from ._models.report import Report
from ._ops.gemm import gemm
from ._ops.gram import gram
from ._ops.grouped_gemm import grouped_gemm
from ._ops.quantize import quantize
from ._ops.registry import ops_to_save
from ._ops.scaled_gemm import scaled_gemm
from ._planning.explain import Explanation, Plan, explain
from ._planning.menu import Kernel, kernels
from ._planning.tune import Tuned, tune
from ._planning.tuning import load_tuning, unload_tuning
from ._routing import Route, disable, enable, enabled, routed

# A pickled graph names these by their module, and the public one never moves.
_LAYERS = linear, mlp, gated_mlp, linear_cross_entropy, token_logprobs, linear_divergence, experts
for _layer in (*_LAYERS, TokenLogprobs, gram, grouped_gemm, quantize, scaled_gemm):
    _layer.__module__ = __name__

__version__ = "0.1.0"
__all__ = [
    "Explanation",
    "Kernel",
    "Plan",
    "Report",
    "Route",
    "TokenLogprobs",
    "Tuned",
    "configure",
    "disable",
    "enable",
    "enabled",
    "experts",
    "explain",
    "gated_mlp",
    "gemm",
    "gram",
    "grouped_gemm",
    "kernels",
    "linear",
    "linear_cross_entropy",
    "linear_divergence",
    "load_tuning",
    "mlp",
    "nn",
    "ops_to_save",
    "optimize",
    "quantize",
    "routed",
    "scaled_gemm",
    "tiles",
    "token_logprobs",
    "tune",
    "unload_tuning",
]
