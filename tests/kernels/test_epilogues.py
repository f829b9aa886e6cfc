"""Each entry of the table of epilogues, on each of its rows, against its reference.

The operands are -1, 0 or 1 and the activation is ReLU, so every output is exact.
"""

import subprocess
from dataclasses import replace
from functools import partial

import pytest
import torch

import cutlass_ops
from builder import BuildError, toolkit
from cutlass_ops._ops.call import call_of
from menu import specs
from menu.epilogues import COLUMN, ELEMENT, EPILOGUES, ROW, ROW_SUM, TILE, Epilogue
from menu.rows import MENU
from support import (
    ROOT,
    SENTINEL,
    assert_exact,
    each_of,
    fused,
    integers,
    needs_hopper,
    ops_run_by,
    surrounded,
)

# A head's tests have the rows of its epilogues, which have no reference.
ENTRIES = {name: own for name, own in EPILOGUES.items() if not own.pads_rows}
ENTRY_OF_ROW = {
    row.name: row.epilogue for row in MENU if row.epilogue.name in ENTRIES.keys() - {"linear"}
}
each_entry = pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)
each_row = each_of(*(row for row in cutlass_ops.kernels() if row.name in ENTRY_OF_ROW))


def arguments_of(entry, m, n, k, dtype, device="cuda", b_order="col", pad=0):
    def make(*shape, **placement):
        return integers(*shape, dtype=dtype, device=device, **placement).clamp_(-1, 1)

    makers = {
        ELEMENT: lambda: make(m, n, pad=pad),
        COLUMN: lambda: make(1, n)[0],
        ROW: lambda: make(m).float(),
    }
    return {
        "a": [make(m, k, pad=pad)],
        "b": [make(k, n, order=b_order, pad=pad * i) for i in range(entry.accumulators)],
        "bias": make(1, n)[0] if entry.bias else None,
        "epilogue": entry.name,
        "inputs": [makers[kind]() for kind in entry.inputs.values()],
        "scalars": [2.0] * len(entry.scalars),
        "activation": "relu" if "relu" in entry.activations else None,
        "saves": 1,
    }


def exactly(entry, given):
    """In float64 no kernel fuses, so the reference runs."""
    wide = {name: [own.double() for own in given[name]] for name in ("a", "b")}
    kinds = entry.inputs.values()
    wide["inputs"] = [
        own if kind == ROW else own.double()
        for own, kind in zip(given["inputs"], kinds, strict=True)
    ]
    wide["bias"] = None if given["bias"] is None else given["bias"].double()
    dtypes = [
        torch.float32 if kind == ROW_SUM else given["a"][0].dtype for kind in entry.outputs.values()
    ]
    return [own.to(dtype) for own, dtype in zip(fused(**given | wide), dtypes, strict=True)]


@pytest.mark.gpu
@each_row
@pytest.mark.parametrize("pad", [0, 8])
def test_each_plan_of_each_row_is_exact(kernel, pad):
    entry, (rows, cols, _) = ENTRY_OF_ROW[kernel.name], kernel.tile
    for m, n in ((1, 8), (rows + 21, cols + 40), (40 * rows + 5, 5 * cols + 72)):
        given = arguments_of(entry, m, n, 72, kernel.dtype, b_order=kernel.layouts[1], pad=pad)
        expected = exactly(entry, given)
        call = call_of(c=given.pop("bias"), **given, kernel=kernel.name)
        for plan in call.candidates_on_gpu(0):
            out = surrounded((m, n), kernel.dtype, "cuda", SENTINEL)
            assert plan.fields()["fused"]
            assert_exact(call.run(plan, out), expected, plan.fields())
            assert (out.fill_(SENTINEL)._base == SENTINEL).all()


@pytest.mark.gpu
@each_row
def test_the_op_fuses_with_no_bias_and_nothing_saved(kernel):
    entry = ENTRY_OF_ROW[kernel.name]
    given = arguments_of(entry, 1500, 456, 136, kernel.dtype, b_order=kernel.layouts[1]) | {
        "bias": None
    }
    run = partial(fused, **given | {"saves": 0}, kernel_name=kernel.name)
    pairs = zip(exactly(entry, given), entry.outputs.values(), strict=True)
    assert_exact(run(), [own for own, kind in pairs if kind in (ELEMENT, ROW_SUM)])
    assert "cutlass_ops::gemm" not in ops_run_by(run)


@each_entry
@pytest.mark.parametrize("sizes", [(0, 16, 8), (5, 0, 8), (5, 16, 0), (37, 21, 13), (64, 32, 16)])
def test_any_size_and_the_fake_kernel(device, entry, sizes):
    given = arguments_of(entry, *sizes, torch.bfloat16, device)
    assert_exact(fused(**given), exactly(entry, given))
    if all(sizes):
        torch.library.opcheck(torch.ops.cutlass_ops._product.default, (), given)


def test_add_norm_leaves_only_each_rows_scale_of_an_rms_norm(device):
    x, weight, residual, gain = (
        torch.randn(shape, device=device) for shape in [(9, 8), (8, 16), (9, 16), (16,)]
    )
    stream, scaled, squares = fused(x, weight, "add_norm", inputs=[residual, gain])
    torch.testing.assert_close(stream, x @ weight + residual)
    normed = scaled * (squares[:, None] / 16 + 1e-6).rsqrt()
    torch.testing.assert_close(normed, torch.rms_norm(stream, [16], gain, 1e-6))


@pytest.mark.gpu
def test_a_rows_sum_keeps_its_bits_on_any_row_and_in_any_batch():
    needs_hopper()
    shapes = (3000, 256), (2120, 256), (3000, 2120), (2120,)
    x, weight, residual, gain = (torch.randn(own, device="cuda").bfloat16() for own in shapes)

    def run(rows, **forced):
        return [
            own[:1]
            for own in fused(
                x[:rows], weight.T, "add_norm", inputs=[residual[:rows], gain], **forced
            )
        ]

    with cutlass_ops.configure(batch_invariant=True):
        expected = run(1)
        for name in (None, *(own for own in ENTRY_OF_ROW if "bf16" in own and "add_norm" in own)):
            for rows in (7, 3000):
                assert_exact(run(rows, kernel_name=name), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epilogue": "norm"}, "no epilogue named 'norm'"),
        ({"activation": "gelu"}, "add_norm has no activation named 'gelu'"),
        ({"inputs": []}, "takes 2 inputs and 0 scalars, not 0"),
        ({"inputs": [torch.ones(4, 8), torch.ones(7)]}, r"gain of shape \[7\] does not broadcast"),
        (
            {"inputs": [torch.ones(4, 8).half(), torch.ones(8)]},
            "residual is torch.float16, but must be",
        ),
        ({"side_by_side": True}, "cannot give the output squares"),
    ],
)
def test_the_entry_gives_the_checks(change, message):
    given = arguments_of(EPILOGUES["add_norm"], 4, 8, 2, torch.float32, "cpu")
    with pytest.raises((ValueError, RuntimeError), match=message):
        fused(**given | change)


SIMPLE = Epilogue("trial", inputs={"x": ELEMENT}, outputs={"y": ELEMENT})
CALL = "__device__ Out operator()(float sum, In in) const { return {sum + in.x}; }"


@pytest.mark.parametrize(
    ("entry", "members", "message"),
    [
        (SIMPLE, CALL, None),
        (
            SIMPLE,
            "__device__ float operator()(float sum) const { return sum; }",
            "must take each accumulator",
        ),
        (SIMPLE, CALL + "__device__ TileOut end_row();", "only a functor with TILE outputs"),
        (SIMPLE, CALL + "float total;", "only a functor with TILE outputs"),
        (replace(SIMPLE, outputs={"y": ELEMENT, "most": TILE}), CALL, "need begin_row and end_row"),
        (replace(SIMPLE, inputs={"x": ROW_SUM}), CALL, "a kind of output is among the inputs"),
        (
            replace(SIMPLE, inputs={"x": ROW}, takes_groups=True),
            CALL,
            "groups have no values for each row",
        ),
    ],
)
def test_a_functor_that_the_driver_cannot_serve_does_not_compile(tmp_path, entry, members, message):
    try:
        nvcc = toolkit.find(torch.version.cuda or "13").command
    except BuildError:
        pytest.skip("needs nvcc")
    functor = f"struct Trial : cutlass_ops::spec::Trial {{ {members} }};"
    source = f"{specs.header(entry)}{functor}\nstatic_assert(cutlass_ops::check_functor<Trial>());"
    (tmp_path / "trial.cu").write_text(source.replace("#pragma once", ""))
    command = [*nvcc, "-std=c++17", f"-I{ROOT / 'csrc'}", "-ptx", "trial.cu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (message in done.stderr and done.returncode) if message else done.returncode == 0, (
        done.stderr
    )
