"""Other ways to run a case, for `--peers`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._measure.case import Case
from .._measure.timing import Contender
from . import groups, scaled


def _cublaslt(case: Case) -> Contender:
    def contender(a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        before = torch.backends.cuda.preferred_blas_library()
        torch.backends.cuda.preferred_blas_library("cublaslt")
        try:
            return case.with_torch(a, b, c)
        finally:
            torch.backends.cuda.preferred_blas_library(before)

    return contender


def _whole_k(case: Case) -> Contender:
    """torch with split-K forbidden, which only its cuBLASLt path can do."""
    in_cublaslt, setting = _cublaslt(case), torch.backends.cuda.matmul
    name = f"allow_{'fp16' if case.dtype == 'fp16' else 'bf16'}_reduced_precision_reduction"

    def contender(a: Tensor, b: Tensor, c: Tensor | None) -> Any:
        before = getattr(setting, name), getattr(setting, f"{name}_split_k")
        setattr(setting, name, (False, False))
        try:
            return in_cublaslt(a, b, c)
        finally:
            setattr(setting, name, before)

    return contender


def _compiled(case: Case) -> Contender:
    torch.compiler.reset()
    compiled = torch.compile(case.with_torch, mode="max-autotune-no-cudagraphs", dynamic=False)
    setting = torch.backends.cuda.matmul

    def contender(a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        # Inductor also reads torch's older TF32 flag, which raises unless the two agree.
        before = setting.fp32_precision
        setting.allow_tf32 = before == "tf32"
        try:
            return compiled(a, b, c)
        finally:
            setting.allow_tf32 = False
            setting.fp32_precision = before

    return contender


def _deepgemm(case: Case) -> Contender | None:
    return scaled.deepgemm(case) if isinstance(case, scaled.ScaledCase) else groups.deepgemm(case)


PEERS: dict[str, Callable[[Case], Contender | None]] = {
    "cublaslt": _cublaslt,
    "whole_k": _whole_k,
    "compile": _compiled,
    "deepgemm": _deepgemm,
}
