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

    chosen = call_of(a, b).candidates_on_arch(80)[0]
    matrices, rows, cols, form_of_a, form_of_b = map(chosen.tuning_key().get, ["batch", *"mnab"])
    assert matrices * rows * cols == math.prod(batch) * m * 4
    shares_b = [dim for dim in range(len(batch)) if b.size(dim) == 1 and rows > m]
    shares_a = [dim for dim in range(len(batch)) if a.size(dim) == 1 and cols > 4]
    others = [dim for dim in range(len(batch)) if dim not in shares_a + shares_b]
    assert matrices == math.prod(batch[dim] for dim in others)

    def has_one_stride(operand, dims):
        whole = operand.expand(*batch, -1, -1)
        sizes, strides = ([own(dim) for dim in dims] for own in (whole.size, whole.stride))
        starts = torch.arange(10_000).as_strided(sizes, strides).flatten()
        return len(set(starts.diff().tolist())) <= 1

    for name, operand, form, folded in (
        ("a", a, form_of_a, [*shares_b, -2]),
        ("b", b, form_of_b, [*shares_a, -1]),
    ):
        in_place = has_one_stride(operand, others) and has_one_stride(operand, folded)
        assert (form != "strided") == in_place
        assert in_place or name in chosen.fields()["repack"]
