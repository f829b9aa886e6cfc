"""enable(), disable() and enabled()."""

import threading

import pytest
import torch

from cutlass_ops import disable, enable, enabled, explain, routed
from cutlass_ops._native import BUILD
from support import assert_exact, integers, reference, run_python

pytestmark = pytest.mark.skipif(BUILD["cuda"] is None, reason="needs a build with kernels")


@pytest.fixture(autouse=True)
def _clean_slate():
    routed(clear=True)
    yield
    disable()


def is_on():
    table = torch._C._dispatch_dump_table("aten::mm").splitlines()
    return "routing.cpp" in next(line for line in table if line.startswith("CUDA:"))


def calls():
    return sum(route.calls for route in routed(clear=True))


def test_import_changes_nothing_and_disable_restores_torch_in_silence():
    done = run_python("""
        import torch
        def dump():
            return [torch._C._dispatch_dump(f"aten::{op}") for op in ("mm", "bmm.out", "addmm_")]
        before = dump()
        import cutlass_ops
        assert dump() == before
        cutlass_ops.enable(), cutlass_ops.enable()
        assert all(now != then for now, then in zip(dump(), before))
        cutlass_ops.disable()
        assert dump() == before and not torch.cuda.is_initialized()
    """)
    assert done.stderr == ""


def test_the_context_nests_and_survives_an_exception():
    with enabled():
        with pytest.raises(KeyError), enabled():
            raise KeyError
        assert is_on()
        disable()
        assert not is_on()
    assert not is_on()
    enable()
    with enabled():
        disable()
    assert is_on()


def test_cpu_products_stay_with_torch():
    with enabled():
        assert (torch.ones(2, 3) @ torch.ones(3, 2)).sum() == 12
    assert routed() == []


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [(), (3,)], ids=str)
def test_each_overload(dtype, batch):
    a, b, c = (integers(*batch, *shape, dtype=dtype) for shape in [(40, 75), (75, 24), (40, 24)])
    mm, addmm = (torch.bmm, torch.baddbmm) if batch else (torch.mm, torch.addmm)
    in_place = torch.Tensor.baddbmm_ if batch else torch.Tensor.addmm_
    options = [{}, {"out_dtype": torch.float32}] if dtype.itemsize == 2 else [{}]
    for option in options:
        wide = option.get("out_dtype", dtype)
        products, sums = reference(a, b, dtype=wide), reference(a, b, c, 2, 3, wide)
        with enabled():
            assert_exact(mm(a, b, **option), products)
            assert_exact(mm(a, b, out=torch.empty_like(products), **option), products)
            assert_exact(addmm(c, a, b, alpha=2, beta=3, **option), sums)
            assert_exact(
                addmm(c, a, b, alpha=2, beta=3, out=torch.empty_like(sums), **option), sums
            )
        assert calls() == 4
    with enabled():
        result = in_place(c.clone(), a, b, alpha=2, beta=3)
    assert_exact(result, reference(a, b, c, 2, 3))
    assert calls() == 1


@pytest.mark.gpu
def test_linear_matmul_and_einsum_forward_and_backward():
    x, weight, bias = (integers(*s).clone().requires_grad_() for s in [(2, 9, 16), (24, 16), (24,)])

    def work():
        y = torch.nn.functional.linear(x, weight, bias)
        result = torch.einsum("bik,bjk->bij", y @ weight, x).clamp(-9, 9) + y.sum()
        return result, *torch.autograd.grad(result.sum(), (x, weight, bias))

    expected = work()
    with enabled():
        assert_exact(work(), expected)
    assert calls() == 9


@pytest.mark.gpu
def test_the_record_names_shape_count_and_kernel_from_any_thread():
    a, b = integers(40, 72), integers(72, 24)
    with enabled():
        a @ b
        thread = threading.Thread(target=lambda: a @ b)
        thread.start()
        thread.join()
    a @ b
    (route,) = routed()
    assert (route.op, route.dtype, route.batch, route.m, route.n, route.k) == (
        "mm",
        torch.float32,
        1,
        40,
        24,
        72,
    )
    assert (route.kernel, route.calls) == (explain(a, b).kernel, 2)


@pytest.mark.gpu
def test_what_the_menu_does_not_serve_goes_to_torch():
    a, b = integers(8, 6).clone(), integers(6, 4).clone()
    others = [
        lambda: a.cfloat().conj() @ b.cfloat(),
        lambda: a.to_sparse() @ b,
        lambda: a.to_sparse_csr() @ b,
        lambda: torch.mm(a, b, out=a.new_empty(0)),
    ]
    expected = [other() for other in others]
    with enabled():
        assert_exact([other() for other in others], expected)
        assert calls() == 0
        assert_exact(torch.mm(torch._neg_view(a), b), -expected[1])


@pytest.mark.gpu
def test_errors_are_torchs_own():
    a, b = integers(8, 6), integers(6, 4)
    bad_calls = [
        lambda: torch.mm(a, a),
        lambda: torch.mm(a, b.half()),
        lambda: torch.mm(a, b.cpu()),
        lambda: torch.mm(a[None], b),
        lambda: torch.mm(a.int(), b.int()),
        lambda: torch.bmm(a[None], b.expand(2, 6, 4)),
        lambda: torch.addmm(a, a, b),
        lambda: torch.mm(a, b, out=a.new_empty(8, 4).half()),
    ]
    for call in bad_calls:
        with pytest.raises(RuntimeError) as theirs:
            call()
        with enabled(), pytest.raises(RuntimeError) as ours:
            call()
        assert str(ours.value) == str(theirs.value)


@pytest.mark.gpu
def test_compiled_code_is_routed_when_it_runs():
    torch.compiler.reset()
    a, b = integers(40, 72).clone(), integers(72, 24).clone()
    compiled, expected = torch.compile(lambda a, b: a @ b, fullgraph=True), reference(a, b)
    with enabled():
        assert_exact(compiled(a, b), expected)
    assert calls() == 1
    compiled(a, b)
    assert calls() == 0


@pytest.mark.gpu
def test_no_tf32_where_torchs_own_formulas_forbid_it(monkeypatch):
    factor = torch.linalg.cholesky(torch.eye(2048, device="cuda").requires_grad_())
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    with enabled():
        factor.backward(torch.ones_like(factor))
    kernels = [route.kernel for route in routed()]
    assert kernels and all("_f32_" in kernel for kernel in kernels)


def test_torch_may_replace_its_own_kernel_between_two_blocks():
    run_python("""
        import torch, cutlass_ops
        a = torch.ones(2, 3, 3)
        for value in (1, 2):
            with torch.library._scoped_library("aten", "IMPL") as library:
                library.impl("bmm", lambda left, right: left + value, "CUDA")
                with cutlass_ops.enabled():
                    passed_on = torch.ops.aten.bmm.default._op_dk(torch._C.DispatchKey.CUDA, a, a)
                assert torch.equal(passed_on, a + value)
    """)
