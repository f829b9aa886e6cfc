"""Where our own products are known to be as fast as torch's."""

from functools import cache

import torch

from .._planning.menu import kernels

MULTIPLIED_ON = {(9, 0)}
"""By compute capability. The benchmark empties it, to time the way of other GPUs."""


def fault_of(device: torch.device, fp8: bool = False) -> str:
    """Why torch should multiply on it, if so. The CPU's products are ATen's either way."""
    if device.type == "cpu":
        return ""
    if device.type != "cuda":
        return f"it is on a {device.type} device"
    if torch.cuda.get_device_capability(device) not in MULTIPLIED_ON:
        if fp8:
            return "this GPU has no FP8 kernels on the menu"
        return "torch's products are likely faster on this GPU"
    if not _is_built(fp8):
        return f"this build has no {'FP8 ' * fp8}kernels for this GPU; build for 9.0"
    return ""


def fault_of_layer(device: torch.device, dtype: torch.dtype) -> str:
    """With an adapter or a 4-bit weight, whose kernels are 16-bit."""
    is_wide = device.type == "cuda" and dtype.itemsize != 2
    return fault_of(device) or (f"it multiplies in {dtype}" if is_wide else "")


# As `torch.compiler.assume_constant_result` does, which would import Dynamo.
vars(fault_of_layer)["_dynamo_marked_constant"] = True


def fault_of_weights(module: torch.nn.Module, fp8: bool = False) -> str:
    """Those that are not on a GPU may yet move to one that suits."""
    devices = {own.device for own in module.parameters() if own.is_cuda}
    return next(filter(None, (fault_of(own, fp8) for own in devices)), "")


@cache
def _is_built(fp8: bool) -> bool:
    dtypes = [torch.float8_e4m3fn] if fp8 else [torch.float16, torch.bfloat16]
    return any(row.built and row.arch == 90 and row.dtype in dtypes for row in kernels())
