"""Says what `gemm` or a layer would do with a problem, and why."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .._layers.cross_entropy import MOST_UNFUSED_LOGITS
from .._native import BUILD, native
from .._ops.activations import Activation
from .._ops.call import Precision
from .arguments import planned_call, segments_of

_DEFAULT_ARCH = 90
_RUNNERS_UP = 4


@dataclass(frozen=True, kw_only=True)
class Plan:
    """One way to run a problem."""

    kernel: str | None
    """None when no product runs on a GPU: for CPU tensors, an empty problem, or alpha = 0."""
    swap: bool = False
    """Whether the kernel computes the transposed product, b.T @ a.T."""
    repack: tuple[str, ...] = ()
    """Which of "a" and "b" are first copied into a form that the kernel reads."""
    passes: int = 1
    """How many parts of K are copied and multiplied in turn, which keeps the copy small."""
    split_k: int = 1
    joined: bool = False
    """Whether a cluster adds up the slices of K, where otherwise a second kernel does."""
    stream_k: int = 0
    """How many blocks share the K steps of the last wave's tiles."""
    tile: tuple[int, int, int] = (1, 1, 1)
    cluster: tuple[int, int] = (1, 1)
    """Blocks along M and N that share their loads."""
    matrices: int = 1
    """How many matrices of the batch one block takes."""
    raster: str = "n"
    swizzle: int = 1
    """Tiles run in bands along `raster` that are this many clusters wide."""
    drawn: bool = False
    """Whether blocks draw their tiles from a counter, so that none waits for a busy SM."""
    fused: bool = False
    """Whether one kernel also does the activation, gate or softmax, or takes all segments."""
    triangular: bool = False
    """Whether it computes one triangle of a symmetric product, and mirrors it."""
    workspace_bytes: int = 0
    estimated_us: float = 0.0
    """From the cost model; not a measurement."""
    tile_share: float = 0.0
    """The share of the tiles' elements that lie inside the result."""
    sm_share: float = 0.0
    """The share of the SMs that have a tile, over all waves."""
    limit: str = ""
    """What takes the longest, by the cost model."""
    lost_because: str = ""
    """For a runner-up."""

    def __str__(self) -> str:
        name, (m, n, _) = self.kernel or "no kernel", self.tile
        words = [
            name,
            f"tiles of {m}x{n}" * (name.startswith("sm90") and f"_{m}x{n}x" not in name),
            "a and b swapped" * self.swap,
            f"{' and '.join(self.repack)} repacked" * bool(self.repack),
            f"K in {self.passes} passes" * (self.passes > 1),
            "clusters of {}x{}".format(*self.cluster) * (self.cluster != (1, 1)),
            f"K in {self.split_k} slices" * (self.split_k > 1),
            "joined in clusters" * self.joined,
            f"last wave shared by {self.stream_k} blocks" * (self.stream_k > 0),
            "fused" * self.fused,
            "one triangle mirrored" * self.triangular,
        ]
        return ", ".join(filter(None, words))


@dataclass(frozen=True, kw_only=True)
class Explanation(Plan):
    """The plan that `gemm` runs, and why."""

    device: str
    reason: str
    floor_us: float = 0.0
    """The fewest bytes at the memory's rate, or the math at its peak, whichever is longer."""
    runners_up: tuple[Plan, ...] = ()
    """The best plans of the next best kernels or, for a forced kernel, its next best plans."""
    cannot_run: dict[str, str] = field(default_factory=dict, hash=False)
    """The kernels for this dtype that cannot run the problem here, each with the reason."""
    tuned: bool = False
    """Whether the plan comes from a tuning file."""
    kept_because: str = ""
    """Why `enable()` leaves this product to torch, if it does."""

    def __str__(self) -> str:
        lines = [f"plan       {Plan.__str__(self)}", f"device     {self.device}"]
        if self.kernel:
            lines += [
                f"tiles      {'x'.join(map(str, self.tile))}, "
                f"in bands of {self.swizzle} along {self.raster.upper()}"
                + ", drawn from a counter"
                * self.drawn,
                f"in use     {self.tile_share:.0%} of each tile, {self.sm_share:.0%} of the SMs",
                f"workspace  {self.workspace_bytes:,} bytes",
                f"estimate   {self.estimated_us:.1f} us, most of it for {self.limit}",
                f"floor      {self.floor_us:.1f} us",
            ]
        lines.append(f"why        {self.reason}")
        if self.kept_because:
            lines.append(f"not routed {self.kept_because}")
        for plan in self.runners_up:
            lines += [
                f"runner-up  {plan.estimated_us:.1f} us: {plan}",
                f"{'':13}{plan.lost_because}",
            ]
        for reason, count in Counter(self.cannot_run.values()).items():
            name = next(name for name, own in self.cannot_run.items() if own == reason)
            lines.append(f"cannot run {name}{f' and {count - 1} more' * (count > 1)}: {reason}")
        return "\n".join(lines)


def explain(
    a: Tensor | Sequence[Tensor],
    b: Tensor | Sequence[Tensor],
    c: Tensor | None = None,
    *,
    arch: int | None = None,
    alpha: float = 1,
    beta: float = 1,
    out_dtype: torch.dtype | None = None,
    precision: Precision | None = None,
    kernel: str | None = None,
    split_k: int | None = None,
    activation: Activation | None = None,
    backward: bool = False,
    up: Tensor | None = None,
    target: Tensor | None = None,
    softcap: float | None = None,
    offsets: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
) -> Explanation:
    """The plan for `gemm` with these arguments, outside autocast. Runs nothing.

    Args:
        a: Or up to three segments along K, whose products with those of `b` are added, as for the
            input's gradient in `gated_mlp`. Segments of `b` alone lie side by side.
        arch: Plans for the typical GPU of an architecture with all its kernels built, as in 80
            for an A100. Without it, CUDA tensors get their own GPU, and meta tensors the current
            GPU or, if there is none, an H100.
        activation: Plans `activation(a @ b + c)`, as `linear` runs it in training.
        backward: Plans `(a @ b) * activation'(c)` instead, as in the backward pass of `mlp`.
        up: Plans a product of `gated_mlp`: `activation(a @ b) * (a @ up)` or, backward, the
            gradients of the gate's inputs `c` and `up`.
        target: Plans the logits of `linear_cross_entropy`, with `c` as its bias, and any `softcap`.
        offsets: Plans `grouped_gemm`, with `c` as its bias, or with `up` a product of `experts`.
            Only their number matters.
        a_scale: With `b_scale`, for 8-bit `a` and `b`, which plan `scaled_gemm`.
    """
    call = planned_call(
        a, b, c, alpha=alpha, beta=beta, out_dtype=out_dtype, precision=precision, kernel=kernel,
        split_k=split_k, activation=activation, backward=backward, up=up, target=target,
        softcap=softcap, offsets=offsets, a_scale=a_scale, b_scale=b_scale,
    )  # fmt: skip
    a = segments_of(a)[0]
    if arch is None and a.is_cpu:
        call.result_shape()
        return Explanation(kernel=None, device="CPU", reason="CPU tensors go through ATen")

    device, candidates = _weigh(call, a, arch)
    first = candidates[0]
    best = Plan(**first.fields())
    if best.kernel is None:
        reason = "there is no product to compute, so the result is beta * c"
    elif first.tuned:
        reason = "it was the fastest when this shape was tuned"
    else:
        among = " with the forced kernel or split" if kernel or split_k else ""
        reason = f"the cost model's choice of the {len(candidates)} plans that can run{among}"
    if a.element_size() == 1 and best.kernel and not first.is_scaled:
        reason = f"no 8-bit kernel runs this here, so wider copies are multiplied by {reason}"
    has_epilogue = bool(activation) or target is not None
    reason += "; each segment is a product of its own" * (
        len(segments_of(b)) > 1 and not best.fused
    )
    reason += f"; a pointwise step follows for the {'activation' if activation else 'softmax'}" * (
        has_epilogue and not best.fused
    )
    if target is not None and not kernel and math.prod(call.result_shape()) <= MOST_UNFUSED_LOGITS:
        reason += "; so few logits take it only after optimize(), compiled or with chunk_size"
    runners_up: list[Plan] = []
    for candidate in candidates[1:]:
        plan = Plan(**candidate.fields())
        if kernel or plan.kernel not in (other.kernel for other in [best, *runners_up]):
            why = _why_it_lost(
                plan,
                best,
                first.tuned,
                widens=a.element_size() == 1 or out_dtype not in (None, a.dtype),
            )
            runners_up.append(replace(plan, lost_because=why))
        if len(runners_up) == _RUNNERS_UP:
            break
    return Explanation(
        **vars(best),
        device=device,
        reason=reason,
        floor_us=max(first.floors()),
        runners_up=tuple(runners_up),
        cannot_run=first.obstacles() if best.kernel else {},
        tuned=first.tuned,
        kept_because=first.kept_because or "",
    )


def _why_it_lost(plan: Plan, best: Plan, tuned: bool, widens: bool) -> str:
    if tuned:
        return "it was not the fastest when this shape was tuned"
    gap = plan.estimated_us / best.estimated_us - 1
    if widens and gap < 0 and plan.split_k < best.split_k:
        return "it is about as fast, and its longer sums are less exact"
    copies = [name for name in plan.repack if name not in best.repack]
    causes = [
        f"copies {' and '.join(copies)} first" * bool(copies),
        f"uses {plan.tile_share:.0%} of each tile" * (plan.tile_share < 0.97 * best.tile_share),
        f"uses {plan.sm_share:.0%} of the SMs" * (plan.sm_share < 0.97 * best.sm_share),
        "needs a pass to add its slices" * (_has_pass(plan) and not _has_pass(best)),
        "is not fused" * (best.fused and not plan.fused),
        "computes both triangles" * (best.triangular and not plan.triangular),
        "writes its result by columns" * (plan.swap and not best.swap),
    ]
    if any(causes):
        return "it " + ", and ".join(filter(None, causes))
    if gap < 0:
        return "the kernel was too slow without clusters to be weighed with them"
    return f"it is {gap:.1%} slower, and most of its time is for {plan.limit}"


def _has_pass(plan: Plan) -> bool:
    return plan.split_k > 1 and not plan.joined


def _weigh(call: Any, a: Tensor, arch: int | None) -> tuple[str, list[Any]]:
    if arch is None and (a.is_cuda or (BUILD["cuda"] and torch.cuda.is_available())):
        index = a.device.index if a.is_cuda else torch.cuda.current_device()
        return torch.cuda.get_device_name(index), call.candidates_on_gpu(index)
    arch = _DEFAULT_ARCH if arch is None else arch
    if arch not in native.typical_archs():
        raise ValueError(f"arch must be one of {native.typical_archs()}, not {arch!r}")
    return f"a typical sm{arch}", call.candidates_on_arch(int(arch))
