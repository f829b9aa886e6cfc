"""torch.compile and the op's registration."""

import shutil
from pathlib import Path

import pytest
import torch

import cutlass_ops
from cutlass_ops import explain, gemm
from support import assert_exact, integers, reference, run_python


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_opcheck(device, batch, transposed):
    a = torch.randn(*batch, 24, 16, device=device)
    b = torch.randn(105, 16, device=device).T if transposed else torch.randn(16, 105, device=device)
    inputs = [t.requires_grad_() for t in (a, b, torch.randn(105, device=device))]
    torch.library.opcheck(torch.ops.cutlass_ops.gemm, (*inputs, 1.5, 0.5))


def test_opcheck_with_options(device):
    a, b = (torch.randn(s, device=device).bfloat16().requires_grad_() for s in [(24, 16), (16, 8)])
    options = {"out_dtype": torch.float32, "split_k": 2}
    torch.library.opcheck(torch.ops.cutlass_ops.gemm, (a, b), options)
    out = torch.empty(24, 8, device=device)
    torch.library.opcheck(torch.ops.cutlass_ops._gemm_out, (out, a.detach(), b.detach()))


def test_one_graph_serves_every_size(device):
    backend = "inductor" if device == "cuda" else "aot_eager"
    layer = torch.compile(
        lambda x, w, c: gemm(x, w.T, c, 2, 3).relu(), fullgraph=True, dynamic=True, backend=backend
    )
    for turn, (m, n, k) in enumerate([(24, 105, 16), (37, 64, 50)]):
        inputs = [
            integers(*s, device=device).clone().requires_grad_() for s in [(m, k), (n, k), (n,)]
        ]
        x, w, c = inputs
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            result = layer(*inputs)
        expected = reference(x, w.T, c, 2, 3).relu()
        assert_exact(result, expected)
        assert_exact(*(torch.autograd.grad(y.sum(), inputs) for y in (result, expected)))


def test_inductor_takes_every_option_and_out(device):
    a, b, c = (integers(*shape, device=device).clone() for shape in [(24, 16), (16, 8), (24, 8)])
    options = {"precision": "ieee", "split_k": 2, "kernel": explain(a, b).kernel}
    expected = reference(a, b, c)
    assert_exact(torch.compile(lambda: gemm(a, b, c, **options), fullgraph=True)(), expected)
    torch.compile(lambda: gemm(a, b, c, out=c, **options), fullgraph=True)()
    assert_exact(c, expected)


def test_import_after_an_earlier_compilation():
    run_python("""
        import torch
        a = torch.ones(8, 8)
        torch.compile(lambda: a @ a)()
        import cutlass_ops
        assert torch.equal(torch.compile(lambda: cutlass_ops.gemm(a, a), fullgraph=True)(), 8 * a)
    """)


def test_a_cached_graph_serves_only_the_build_that_made_it(tmp_path):
    package = Path(cutlass_ops.__file__).parent
    shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("_cutlass"))
    source = f"""
        import sys, torch
        sys.path.insert(0, {str(tmp_path)!r})
        import cutlass_ops
        from torch._dynamo.utils import counters
        x = torch.ones(8, 8)
        torch.compile(lambda: cutlass_ops.linear(x, x), fullgraph=True)()
        print(counters["aot_autograd"]["autograd_cache_hit"])
    """

    def hits():
        return int(run_python(source, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache")).stdout)

    assert [hits(), hits()] == [0, 1]
    with (tmp_path / package.name / "nn.py").open("a") as file:
        file.write("# Another release.\n")
    assert hits() == 0


def test_meta_tensors_are_checked_and_shaped():
    a, b = torch.empty(2, 1, 3, 4, device="meta"), torch.empty(5, 4, 6, device="meta")
    assert gemm(a, b).shape == (2, 5, 3, 6)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        gemm(a, a)
