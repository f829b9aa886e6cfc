"""`explain` and `tune` on gates, the loss, groups, segments and 8-bit products."""

import json

import pytest
import torch
from test_tuning import ENTRY, _nothing_stays_loaded, file_of, h100  # noqa: F401

from cutlass_ops import Plan, explain, gated_mlp, load_tuning, tune
from cutlass_ops.__main__ import main
from cutlass_ops._measure.layer_case import KINDS
from cutlass_ops._measure.shapes import cases_from
from cutlass_ops._planning import tuning_file
from cutlass_ops._planning.arguments import planned_call
from support import assert_exact, integers, meta, needs_hopper, result_and_gradients

PRODUCTS = [(kind, False) for kind in KINDS] + [("gate", True), ("experts", True)]
each_product = pytest.mark.parametrize(("kind", "backward"), PRODUCTS)


def shape_of(kind, sides="1024x512x256"):
    return f"4x{sides}" if "groups" in KINDS[kind] else sides


def arguments_of(kind, backward, device="meta", sides="1024x512x256"):
    (case,) = cases_from([shape_of(kind, sides)], {}, kind, None, backward)
    return case.arguments(device)


@each_product
@pytest.mark.usefixtures("h100")
def test_an_entry_serves_its_own_kind_of_product_alone(tmp_path, kind, backward):
    given = arguments_of(kind, backward)
    first, *others = planned_call(**given).candidates_on_arch(90)
    rival = next(
        own.fields()
        for own in others
        if own.fields()["kernel"] != first.fields()["kernel"]
        and own.fields()["fused"] == first.fields()["fused"]
    )
    plan = {name: rival[name] for name in tuning_file.PLAN}
    assert load_tuning(file_of(tmp_path, {"gpu": ENTRY["gpu"], **first.tuning_key(), **plan})) == 1
    assert Plan.__str__(explain(**given, arch=90)) == str(Plan(**rival))
    served = [own for own in PRODUCTS if explain(**arguments_of(*own), arch=90).tuned]
    assert served == [(kind, backward)]


@each_product
def test_the_command_explains_it(capsys, kind, backward):
    flags = ["--kind", kind, "--arch", "90", "--json", *["--backward"] * backward]
    assert main(["explain", shape_of(kind, "8192x4096x1024"), *flags]) == 0
    (plan,) = json.loads(capsys.readouterr().out)
    assert plan["kernel"].startswith("sm90") and not plan["repack"]
    assert plan["fused"] == (kind in ("gate", "gate-dx", "loss", "experts"))


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ("8x8x8", {"kind": "norm"}, "kind must be one of plain, gate"),
        ("8x8x8", {"kind": "loss", "activation": "gelu"}, "takes no activation"),
        ((meta(8, 8), meta(8, 8)), {"kind": "gate"}, "tensors take no kind"),
        ({"a": meta(8, 8), "b": meta(8, 8), "up": meta(8, 8)}, {}, "up needs an activation"),
    ],
)
def test_a_product_that_does_not_exist_stops_tune(tmp_path, shapes, options, message):
    with pytest.raises(ValueError, match=message):
        tune(shapes, tmp_path / "tuning.json", **options)


@pytest.mark.gpu
@each_product
@pytest.mark.parametrize("by_tensors", [False, True])
def test_tune_saves_a_plan_that_then_runs(tmp_path, kind, backward, by_tensors):
    needs_hopper()
    path, sides = tmp_path / "tuning.json", "384x264x256"
    given = arguments_of(kind, backward, "cuda", sides)
    subject, options = (
        (given, {}) if by_tensors else (shape_of(kind, sides), {"kind": kind, "backward": backward})
    )
    (result,) = tune(subject, path, **options, budget_s=1, progress=False)
    assert result.plans_timed > 1 and load_tuning(path) == 1
    plan = explain(**given)
    assert plan.tuned and Plan.__str__(plan) == str(result.plan)


@pytest.mark.gpu
def test_a_layer_runs_its_tuned_gate(tmp_path):
    needs_hopper()
    x, gate, up = (integers(256, 64, dtype=torch.bfloat16).sign() for _ in range(3))
    expected = result_and_gradients(gated_mlp, [x, gate, up, up.T])
    given = {"a": x, "b": gate.T, "up": up.T, "activation": "silu"}
    name = "sm90_bf16_pingpong_192x128x64_rc_gate"
    assert explain(**given).kernel != name
    (forced, *_) = planned_call(**given, kernel=name).candidates_on_gpu(0)
    plan = {own: forced.fields()[own] for own in tuning_file.PLAN}
    load_tuning(
        file_of(tmp_path, {"gpu": torch.cuda.get_device_name(), **forced.tuning_key(), **plan})
    )
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        assert_exact(result_and_gradients(gated_mlp, [x, gate, up, up.T])[0], expected[0])
    assert any(name in event.name for event in profile.events())
