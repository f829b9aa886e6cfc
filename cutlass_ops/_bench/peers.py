"""Other ways to run a case, for `--peers`."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._case import Case
from .._timing import Contender


def _cublaslt(case: Case) -> Contender:
    def contender(a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        before = torch.backends.cuda.preferred_blas_library()
        torch.backends.cuda.preferred_blas_library("cublaslt")
        try:
            return case.with_torch(a, b, c)
        finally:
            torch.backends.cuda.preferred_blas_library(before)

    return contender


def _compiled(case: Case) -> Contender:
    torch.compiler.reset()
    return torch.compile(case.with_torch, mode="max-autotune-no-cudagraphs", dynamic=False)


PEERS: dict[str, Callable[[Case], Contender]] = {"cublaslt": _cublaslt, "compile": _compiled}
