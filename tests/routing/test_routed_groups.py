"""`torch._grouped_mm` under `enable()`, on the forms and layouts that torch's own tests have."""

import itertools

import pytest
import torch

from cutlass_ops import enabled, routed, tune
from support import assert_exact, integers, needs_hopper, result_and_gradients

pytestmark = pytest.mark.gpu
GROUPS, M, N, K = 4, 16, 32, 64
FORMS = {
    "in M": ((GROUPS * M, K), (GROUPS, K, N), M),
    "in K": ((M, GROUPS * K), (GROUPS * K, N), K),
    "in N": ((GROUPS, M, K), (K, GROUPS * N), N),
    "batch": ((GROUPS, M, K), (GROUPS, K, N), None),
}


@pytest.fixture(autouse=True)
def _clean_slate():
    needs_hopper()
    routed(clear=True)


def samples(form, dtype):
    first, second, step = FORMS[form]
    for orders in itertools.product(("row", "col"), repeat=2):
        for gaps, ends in itertools.product(
            ({}, {"pad": 16, "gap": 64}), ([1, 2, 3, 4], [0, 2, 2, 4])
        ):
            a = integers(*first, dtype=dtype, order=orders[0], **gaps)
            b = integers(*second, dtype=dtype, order=orders[1], **gaps)
            yield a, b, step and torch.tensor(ends, device="cuda").mul(step).int()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("everything", [False, True])
def test_results_gradients_and_strides_are_torchs(form, dtype, everything):
    for inputs in samples(form, dtype):
        grad = torch._grouped_mm(*inputs).random_(-2, 3)
        expected = result_and_gradients(torch._grouped_mm, inputs, grad)
        with enabled(everything):
            results = result_and_gradients(torch._grouped_mm, inputs, grad)
            routed(clear=True)
            torch._grouped_mm(*inputs)
        assert_exact(results, expected)
        assert [own.stride() for own in results] == [own.stride() for own in expected]
        (route,) = (own for own in routed(kept=True) if own.op == "_grouped_mm")
        serves = form == "batch" or (form != "in N" and (everything or dtype.itemsize == 2))
        assert (bool(route.kernel), bool(route.reason)) == (serves, not serves)
        assert (route.batch, route.calls) == (GROUPS, 1)


@pytest.mark.parametrize("form", ["in M", "in K", "batch"])
def test_rows_of_an_odd_width_are_padded_as_torchs(form):
    a, b, offsets = next(samples(form, torch.bfloat16))
    expected = torch._grouped_mm(a, b[..., :27], offsets)
    with enabled():
        result = torch._grouped_mm(a, b[..., :27], offsets)
    assert_exact(result, expected)
    assert result.stride() == expected.stride() and routed()


def test_an_error_stays_torchs():
    a, b, offsets = next(samples("in M", torch.bfloat16))
    for arguments in [
        (a, b),
        (a, b, offsets.long()),
        (a, b, offsets[1:]),
        (a[:, 8:], b, offsets),
        (a, b, offsets, b[:, 0]),
        (a, b, offsets, None, torch.float32),
        (a.double(), b.double(), offsets),
        (b.mT, b, offsets),
        (a[0], b, offsets),
    ]:
        with pytest.raises(RuntimeError) as theirs:
            torch._grouped_mm(*arguments)
        with enabled(), pytest.raises(RuntimeError) as ours:
            torch._grouped_mm(*arguments)
        assert str(ours.value).splitlines()[0] == str(theirs.value).splitlines()[0]
    assert not routed(kept=True)


def test_routed_groups_are_tuned(tmp_path):
    a, b, offsets = next(samples("in M", torch.bfloat16))
    with enabled():
        torch._grouped_mm(a, b, offsets)
        a @ b[0]
    assert len(routed()) == 2 and len(tune(routed(), tmp_path / "tuning.json", budget_s=600)) == 2
