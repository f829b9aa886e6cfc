"""The product that adds to a float32 gradient as it stores."""

import pytest
import torch

from support import (
    SENTINEL,
    assert_only_out_written,
    each_of,
    gemm_rows,
    integers,
    reference,
    surrounded,
)

pytestmark = pytest.mark.gpu
OF_WGRAD = [
    row
    for row in gemm_rows()
    if row.kind in ("pingpong", "cooperative", "streamk")
    and row.dtype.itemsize == 2
    and row.layouts[0] == "col"
]
SHAPES = [
    (2048, 2048, 512),
    (1000, 1544, 264),
    (136, 6000, 4096),
    (6000, 72, 128),
    (3072, 1024, 2048),
    (8, 8, 8),
    (77, 33, 5),
    (64, 64, 0),
]


def check(m, n, k, dtype, kernel=None, out_dtype=torch.float32, **placement):
    a, b = integers(m, k, dtype=dtype, order="col"), integers(k, n, dtype=dtype)
    out = surrounded((m, n), out_dtype, "cuda", SENTINEL, **placement).copy_(integers(m, n))
    expected, version = reference(a, b, out, dtype=out_dtype), out._version
    torch.ops.cutlass_ops._add_product(out, a, b, kernel)
    assert out._version > version
    assert_only_out_written(out, expected, (m, n, k))


@each_of(*OF_WGRAD)
def test_each_row(kernel):
    for shape in SHAPES:
        check(*shape, kernel.dtype, kernel.name, pad=4)


@pytest.mark.parametrize(
    "placement",
    [{}, {"offset": 1}, {"pad": 1}, {"order": "col"}, {"out_dtype": torch.bfloat16}],
    ids=str,
)
def test_the_chosen_plan_and_results_that_tma_cannot_add_to(placement):
    for shape in [
        *SHAPES,
        (8192, 2048, 4096),
        (4096, 14336, 1024),
        (2048, 8192, 64),
        (1, 64, 64),
        (64, 1, 64),
    ]:
        check(*shape, torch.bfloat16, **placement)


def test_it_rounds_as_an_add_after_the_product_does():
    a, b = torch.randn(2, 512, 2048, device="cuda").bfloat16()
    out = torch.randn(2048, 2048, device="cuda")
    a[:, 0], out[0] = 0, 1e-40
    expected = out + torch.ops.cutlass_ops.gemm(a.T, b, out_dtype=torch.float32)
    torch.ops.cutlass_ops._add_product(out, a.T, b)
    assert torch.equal(out, expected)
