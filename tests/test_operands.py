"""Properties of operand analysis, against brute force. Needs no GPU."""

import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cutlass_ops import gemm
from cutlass_ops._ops.call import call_of
from support import assert_exact, reference

PLACES = 200
sides = st.integers(1, 4)
placements = st.tuples(st.tuples(st.integers(0, 12), st.integers(0, 12)), st.integers(0, 40))


@settings(max_examples=500)
@given(sides, sides, sides, placements, placements)
def test_out_is_refused_if_it_overlaps_and_right_if_it_is_not_refused(m, n, k, of_a, of_out):
    memory, places = torch.randint(-3, 4, (PLACES,)).double(), torch.arange(PLACES)
    a, out = memory.as_strided((m, k), *of_a), memory.as_strided((m, n), *of_out)
    read = places.as_strided((m, k), *of_a).flatten().tolist()
    written = places.as_strided((m, n), *of_out).flatten().tolist()
    b = torch.randint(-3, 4, (k, n)).double()
    expected, before = reference(a, b), memory.clone()
    try:
        gemm(a, b, out=out)
    except RuntimeError as error:
        assert "overlap" in str(error)
        assert_exact(memory, before)
        apart = max(read) < min(written) or max(written) < min(read)
        assert not (apart and out.is_contiguous())
    else:
        assert len(set(written)) == m * n and not set(written) & set(read)
        assert_exact(out, expected)


@st.composite
def batches(draw, shape, rows, cols):
    """A view that broadcasts to `shape`, with its batch dimensions stored in any order."""
    own = [draw(st.sampled_from([size, size, 1])) for size in shape]
    order = draw(st.permutations(range(len(shape))))
    stored = torch.empty(*(own[dim] for dim in order), rows, cols, device="meta")
    return stored.movedim(tuple(range(len(shape))), tuple(order))


@settings(max_examples=300)
@given(st.data(), st.lists(st.integers(2, 3), max_size=3), st.integers(2, 5))
def test_batches_collapse_only_where_one_stride_reaches_every_matrix(data, shape, m):
    a, b = data.draw(batches(shape, m, 8)), data.draw(batches(shape, 8, 4))
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])

    def starts(operand):
        strides = operand.expand(*batch, -1, -1).stride()[:-2]
        return torch.arange(10_000).as_strided(batch, strides).flatten()

    def has_one_stride(operand):
        return len(set(starts(operand).diff().tolist())) <= 1

    chosen = call_of(a, b).candidates_on_arch(80)[0]
    *_, matrices, rows, _, _, form_of_a, form_of_b = chosen.tuning_key()[:9]
    assert matrices * rows == math.prod(batch) * m
    for name, operand, form in (("a", a, form_of_a), ("b", b, form_of_b)):
        assert (form != "strided") == has_one_stride(operand)
        assert has_one_stride(operand) or name in chosen.fields()["repack"]
    if rows > m:
        assert not starts(b).any() and set(starts(a).diff().tolist()) == {m * 8}
