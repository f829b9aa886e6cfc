"""The fused products of experts, row by row, and the pass that sums their outputs."""

import math
from functools import partial

import pytest
import torch

import cutlass_ops
from cutlass_ops._ops.call import call_of
from support import (
    assert_exact,
    each_of,
    fused,
    integers,
    meta,
    ops_run_by,
)

ops = torch.ops.cutlass_ops


def gathers(row):
    return row.tile[0] * row.tile[1] <= 128 * 128


@pytest.mark.gpu
@each_of(*(row for row in cutlass_ops.kernels() if row.variant in ("gate", "dgate")))
@pytest.mark.parametrize(
    ("d", "sms", "copies"),
    [
        (8, 0, False),
        (200, 0, False),
        (520, 4, False),
        (8200, 0, False),
        (200, 0, True),
        (520, 4, True),
    ],
)
def test_every_fused_row(kernel, d, sms, copies):
    """Small integers and ReLU, which are exact. A long K is also summed backward."""
    make = partial(integers, dtype=kernel.dtype)
    sizes = torch.tensor([3, 0, 128, 401, 63] + [1, 200, 1000] * 6, device="cuda")
    offsets, rows, h = sizes.cumsum(0).int(), int(sizes.sum()) + 70, 2056 if copies else 264
    x, tokens = make(300, d).sign(), torch.randint(300, (rows,), device="cuda").int()
    wide = partial(cutlass_ops.grouped_gemm, x[tokens].double(), offsets=offsets)
    spared = sms and torch.cuda.get_device_properties().multi_processor_count - sms
    options = {"activation": "relu", "offsets": offsets, "rows": tokens, "kernel_name": kernel.name}
    with cutlass_ops.configure(reserved_sms=spared):
        if kernel.variant == "gate":
            gate_up = make(len(sizes), 2 * h, d).sign()
            gate, up = wide(gate_up.double().mT).chunk(2, 1)
            run = partial(fused, x, gate_up.mT.chunk(2, 2), "gate", saves=1, **options)
            expected = gate.relu() * up, gate, up
        else:
            down, inner = make(len(sizes), d, h), make(2, rows, h)
            of_hidden = wide(down.double())
            run = partial(
                fused, x, down, "dgate", inputs=inner.unbind(), side_by_side=True, **options
            )
            expected = [
                torch.cat([of_hidden * inner[1] * (inner[0] > 0), of_hidden * inner[0].relu()], 1)
            ]
        assert_exact(run(), [own.to(kernel.dtype) for own in expected])
        ran = ops_run_by(run)
    assert "cutlass_ops::_grouped" not in ran
    assert ("aten::unsqueeze" in ran) == (copies or not gathers(kernel)), (
        "only a copy of the rows views them"
    )


@pytest.mark.gpu
@each_of(*(row for row in cutlass_ops.kernels() if row.variant == "gate" and gathers(row)))
def test_every_cluster_of_a_row_that_gathers(kernel):
    x, gate, up = (
        integers(*shape, dtype=kernel.dtype) for shape in [(90, 72), *[(2, 136, 72)] * 2]
    )
    tokens, offsets = (
        torch.randint(90, (3000,)).int().cuda(),
        torch.tensor([1203, 2990]).int().cuda(),
    )
    of_gate, of_up = (
        cutlass_ops.grouped_gemm(x[tokens].double(), own.double().mT, offsets) for own in (gate, up)
    )
    call = call_of(
        x,
        [gate.mT, up.mT],
        kernel=kernel.name,
        epilogue="gate",
        activation="relu",
        offsets=offsets,
        rows=tokens,
    )
    plans = call.candidates_on_gpu(0)
    assert {plan.fields()["cluster"] for plan in plans} == {(1, 1), (2, 1), (4, 1)}
    for plan in plans:
        out = x.new_full((3000, 136), math.nan)
        assert_exact(call.run(plan, out)[0], (of_gate.relu() * of_up).to(x.dtype), plan.fields())


@pytest.mark.parametrize("tokens", [1, 2, 8192])
def test_both_products_are_planned_fused_for_any_number_of_tokens(tokens):
    rows, offsets = meta(8 * tokens, dtype=torch.int32), meta(128, dtype=torch.int32)
    x, weight, inner = meta(tokens, 2048), meta(128, 768, 2048).mT, meta(8 * tokens, 768)
    options = {"activation": "silu", "offsets": offsets, "rows": rows}
    for call in (
        call_of(x, [weight, weight], epilogue="gate", **options),
        call_of(x, weight.contiguous(), epilogue="dgate", inputs=[inner, inner], **options),
    ):
        assert call.candidates_on_arch(90)[0].fields()["fused"]


@pytest.mark.parametrize("width", [8, 1032])
@pytest.mark.parametrize("terms", [1, 2, 5])
def test_sums_of_rows_skip_a_negative_place_whatever_its_factor(device, terms, width):
    matrix = integers(13, width, dtype=torch.bfloat16, device=device)
    places = torch.randint(-1, 13, (37, terms), dtype=torch.int32, device=device)
    factors = integers(37, terms, dtype=torch.float32, device=device)
    expected = (matrix[places] * (factors * (places >= 0))[..., None]).sum(1)
    result = ops._summed(matrix, places, factors.masked_fill(places < 0, math.nan))
    assert_exact(result, expected.bfloat16())
