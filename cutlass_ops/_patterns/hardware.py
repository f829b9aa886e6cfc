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


@cache
def _is_built(fp8: bool) -> bool:
    dtypes = [torch.float8_e4m3fn] if fp8 else [torch.float16, torch.bfloat16]
    return any(row.built and row.arch == 90 and row.dtype in dtypes for row in kernels())
