"""enable(), disable() and enabled()."""

import re
import threading
from itertools import groupby

import pytest
import torch

from cutlass_ops import _routing, configure, disable, enable, enabled, explain, routed
from cutlass_ops._native import BUILD
from cutlass_ops._ops.call import call_of
from support import (
    ROOT,
    assert_exact,
    integers,
    matmul_setting,
    meta,
    needs_hopper,
    no_split_k,
    reference,
    run_python,
)

pytestmark = pytest.mark.skipif(BUILD["cuda"] is None, reason="needs a build with kernels")


@pytest.fixture(autouse=True)
def _clean_slate():
    routed(clear=True)
    yield
    disable()


def is_on():
    table = torch._C._dispatch_dump_table("aten::mm").splitlines()
    return "RegisterCUDA" not in next(line for line in table if line.startswith("CUDA:"))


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
        with enabled(everything=bool(option)):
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
        assert routed() == []
        reasons = {route.dtype: route.reason for route in routed(kept=True)}
        assert "this dtype" in reasons[torch.complex64] and "resizing" in reasons[torch.float32]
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
        lambda: torch.addmm(b[0].bfloat16(), a.bfloat16(), b.bfloat16(), alpha=1e40),
        lambda: torch.mm(a, b, out=a.new_empty(8, 4).half()),
    ]
    for call in bad_calls:
        with pytest.raises(RuntimeError) as theirs:
            call()
        with enabled(), pytest.raises(RuntimeError) as ours:
            call()
        assert str(ours.value) == str(theirs.value)
    assert routed(kept=True) == []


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
    with enabled(everything=True):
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


@pytest.mark.parametrize("op", ["mm", "bmm"])
def test_an_override_from_before_routing_may_be_removed(op):
    run_python(f"""
        import torch, cutlass_ops
        a = torch.ones(2, 2, 2)[{"0" if op == "mm" else ":"}]
        libraries = [torch.library.Library("aten", "IMPL") for _ in range(2)]
        for value, library in enumerate(libraries):
            library.impl("{op}", lambda x, y, value=value: x + value, "CUDA", allow_override=True)
        cutlass_ops.enable()
        for value in (1, 0):
            passed_on = torch.ops.aten.{op}.default._op_dk(torch._C.DispatchKey.CUDA, a, a)
            assert torch.equal(passed_on, a + value)
            libraries.pop()._destroy()
        if torch.cuda.is_available():
            z = a.cuda() * 1j
            assert (torch.{op}(z, z) == -2).all()
            assert (torch.{op}(z.imag, z.imag) == 2).all() and cutlass_ops.routed()
    """)


def test_each_block_restores_the_earlier_choice_of_everything(monkeypatch):
    states = []
    monkeypatch.setattr(_routing.ROUTING, "_apply", lambda routing: states.append(routing))
    enable(everything=True)
    with enabled(), enabled(True):
        pass
    assert [own.everything for own, _ in groupby(states)] == [True, False, True, False, True]


@pytest.mark.gpu
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "shape",
    [(233, 679, 4096), (256, 256, 32768), (64, 64, 4096), (1001, 1003, 8192), (4096, 4096, 4096)],
    ids=str,
)
def test_a_float32_result_is_as_exact_as_torchs(half, shape):
    m, n, k = shape
    a, b = (torch.rand(rows, k, device="cuda").to(half) for rows in (m, n))
    exact = a.double() @ b.double().T

    def error():
        return (torch.mm(a, b.T, out_dtype=torch.float32) - exact).abs().max()

    theirs = error()
    with enabled():
        assert error() <= 2 * theirs


@pytest.mark.parametrize(
    ("shape", "kept"),
    [((233, 679, 4096), True), ((512, 512, 65536), True), ((4096, 4096, 4096), False)],
)
def test_a_float32_result_stays_with_torch_where_that_may_slice_k(shape, kept):
    m, n, k = shape
    plan = explain(meta(m, k), meta(n, k).T, out_dtype=torch.float32, arch=90)
    assert ("more exactly" in plan.kept_because) == kept


def test_each_product_of_torch_is_routed_or_listed():
    """So that one which a new torch adds cannot go unmentioned."""
    manual = (ROOT / "docs/interface.md").read_text()
    section = manual[manual.index("## enable") : manual.index("## Fused layers")]
    products = r"aten::(_?(\w+_|add|bad+|addb)?b?mm|(add)?mv|v?dot)(_v2|_activation)?_?(\.\w+)?"
    names = {
        name.removeprefix("aten::").split(".")[0].rstrip("_")
        for name in torch._C._dispatch_get_all_op_names()
        if re.fullmatch(products, name)
        and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")
    }
    assert {"mm", "addbmm", "_grouped_mm"} <= names
    assert [name for name in sorted(names) if f"`{name}`" not in section] == []


@pytest.mark.gpu
@matmul_setting("allow_fp16_accumulation", True)
def test_float16_sums_are_left_to_torch_unless_everything_is_routed():
    a = integers(64, 64, dtype=torch.half).clone()
    expected = reference(a, a)
    with enabled():
        assert_exact(a @ a, expected)
        a @ a, a.bfloat16() @ a.bfloat16()
    kept, ours = routed(kept=True)
    assert routed(clear=True) == [ours] and (ours.dtype, ours.reason) == (torch.bfloat16, None)
    assert (kept.op, kept.m, kept.calls, kept.kernel) == ("mm", 64, 2, None)
    assert "allow_fp16_accumulation" in kept.reason == explain(a, a).kept_because
    with enabled(everything=True):
        a @ a
    assert [route.reason for route in routed(kept=True)] == [None]


@pytest.mark.parametrize("arch", [75, 80, 89, 100, 120])
@pytest.mark.parametrize(
    ("shape", "taken"),
    [
        ((1, 4096, 4096, 4096), False),
        ((1, 16, 4096, 4096), False),
        ((192, 1024, 1024, 64), False),
        ((1, 4100, 4100, 4100), False),
        ((1, 1, 4096, 4096), False),
        ((1, 8192, 1, 4096), False),
        ((1, 4096, 4096, 1), False),
        ((256, 1, 2048, 128), False),
        ((1, 8, 4096, 4097), False),
        ((1, 8192, 50257, 768), True),
        ((1, 4, 50257, 768), True),
        ((1, 4096, 768, 30522), True),
        ((1, 64, 123, 6), True),
        ((65536, 16, 16, 16), True),
        ((1, 16, 16, 2**24), True),
    ],
    ids=str,
)
def test_off_hopper_only_what_wins_by_construction_is_routed(arch, shape, taken):
    batch, m, n, k = shape
    a, b = meta(batch, m, k, dtype=torch.half), meta(batch, n, k, dtype=torch.half).mT
    plan = explain(a, b, arch=arch)
    assert (not plan.kept_because, "not routed" not in str(plan)) == (taken, taken)
    assert not (taken and explain(a, b, arch=90).kept_because)


@pytest.mark.parametrize(
    ("shape", "dtype", "taken", "taken_with_c"),
    [
        ((1, 4096, 4096, 4096), torch.half, True, True),
        ((1, 4096, 4104, 4096), torch.half, False, True),
        ((1, 1500, 1280, 2048), torch.half, False, True),
        ((1, 1500, 1284, 2048), torch.half, True, True),
        ((1, 96, 8192, 8192), torch.half, False, False),
        ((1, 16, 8192, 8192), torch.half, True, True),
        ((1, 256, 256, 256), torch.half, False, True),
        ((1, 65536, 64, 56), torch.half, False, True),
        ((1, 443, 798, 61), torch.half, False, False),
        ((1, 1500, 1280, 2048), torch.float32, True, True),
        ((1, 65536, 1280, 16), torch.float32, False, False),
        ((1, 1500, 1280, 2048), torch.float64, False, False),
        ((1, 8, 8, 8192), torch.float64, True, True),
        ((100, 256, 256, 64), torch.half, False, False),
        ((100, 1, 2048, 128), torch.half, False, False),
        ((100, 48, 48, 48), torch.half, True, False),
        ((1000, 200, 200, 65), torch.half, True, False),
        ((10, 200, 200, 65), torch.half, False, False),
    ],
    ids=str,
)
def test_on_hopper_the_kinds_that_can_lose_stay_with_torch(shape, dtype, taken, taken_with_c):
    batch, m, n, k = shape
    a, b = meta(batch, m, k, dtype=dtype), meta(batch, n, k, dtype=dtype).mT
    for c, expected in ((None, taken), (meta(batch, m, n, dtype=dtype), taken_with_c)):
        reason = explain(a, b, c, arch=90).kept_because
        assert not reason if expected else "this kind of product" in reason
    for setting in ({"batch_invariant": True}, {"reserved_sms": 8}):
        with configure(**setting):
            assert not explain(a, b, arch=90).kept_because


def test_a_hopper_card_with_slow_float64_keeps_large_float32_with_torch(dtype):
    a = meta(4096, 4096, dtype=dtype)
    plan = call_of(a, a).candidates_on_card(90, "NVIDIA H20", 78, 8)[0]
    assert bool(plan.kept_because) == (dtype.itemsize > 2)


@no_split_k()
def test_off_hopper_a_row_never_changes_hands_when_split_k_is_forbidden():
    assert "split-K" in explain(meta(8, 8), meta(8, 8), arch=80).kept_because


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "max-autotune-no-cudagraphs"])
def test_inductor_times_and_caches_torchs_kernels_whatever_is_routed(mode, tmp_path):
    needs_hopper()
    source = f"""
        import torch, cutlass_ops
        from torch._inductor.utils import run_and_get_code
        torch._inductor.config.max_autotune_gemm_backends = "ATEN"
        torch._inductor.config.compile_threads = 1
        x, w = (torch.randn(n, 768, device="cuda").bfloat16() for n in (4096, 50257))
        with cutlass_ops.enabled(everything=True):
            _, (code,) = run_and_get_code(torch.compile(lambda: x @ w.T, mode="{mode}"))
        assert "50264" in code, "Inductor did not pad"
        assert [(route.n, route.calls) for route in cutlass_ops.routed()] == [(50264, 1)]
        assert any("Inductor" in route.reason for route in cutlass_ops.routed(True) if route.reason)
    """
    run_python(source, TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
