"""Tuning from what a model ran: ranges of M, shapes that torch wins, and the budget."""

import json
import time
from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_tuning import (  # noqa: F401
    ENTRY,
    VERSION_1,
    _nothing_stays_loaded,
    file_of,
    h100,
    plan_of,
)

import cutlass_ops
from cutlass_ops import Route, enabled, explain, load_tuning, routed, tune
from cutlass_ops._planning import tuning_file, workload
from cutlass_ops._planning.arguments import planned_call
from cutlass_ops._planning.search import Search
from support import assert_exact, integers, needs_hopper, no_split_k, reference

OTHER = "sm90_bf16_cooperative_128x128x64_rc"
RANGED = ENTRY | {"m_range": [896, 1152], "torch_wins": False}
on_h100 = pytest.mark.usefixtures("h100")


@on_h100
def test_an_entry_serves_its_range_and_no_more(tmp_path):
    assert load_tuning(file_of(tmp_path, RANGED)) == 1
    assert [plan_of(m).tuned for m in (895, 896, 1024, 1152, 1153)] == [0, 1, 1, 1, 0]
    assert {plan_of(m).kernel for m in (896, 1152)} == {plan_of().kernel}
    assert not plan_of(b_order="row").tuned


@on_h100
def test_an_exact_entry_goes_first_and_then_the_nearest_range(tmp_path):
    near = RANGED | {"m": 1100, "m_range": [960, 1240], "kernel": OTHER}
    load_tuning(file_of(tmp_path, RANGED | {"kernel": "sm70_bf16_direct"}, near))
    assert [plan_of(m).kernel for m in (1056, 1064)] == ["sm70_bf16_direct", OTHER]
    load_tuning(VERSION_1)
    assert (plan_of().split_k, plan_of(1032).kernel) == (3, "sm70_bf16_direct")
    assert plan_of().kernel != "sm70_bf16_direct"


@on_h100
def test_a_plan_gives_way_within_its_kernel_where_it_would_need_another_wave(tmp_path):
    plan = {"kernel": OTHER, "swap": False, "tile": [128, 128, 64], "split_k": 4}
    load_tuning(file_of(tmp_path, RANGED | plan))
    assert plan_of().split_k == 4
    assert (plan_of(1100).kernel, plan_of(1100).tuned) == (OTHER, True)
    assert plan_of(1100).estimated_us <= 1.15 * plan_of(1100, kernel=OTHER).estimated_us


@on_h100
def test_routing_takes_a_kind_that_can_lose_once_it_has_won(tmp_path):
    assert "this kind of product" in plan_of(1000).kept_because
    load_tuning(file_of(tmp_path, RANGED))
    assert not plan_of(1000).kept_because and plan_of(2000).kept_because


@on_h100
def test_routing_leaves_a_range_that_torch_wins_but_gemm_keeps_its_plan(tmp_path):
    load_tuning(file_of(tmp_path, RANGED | {"torch_wins": True}))
    assert "torch was faster" in plan_of(1000).kept_because and plan_of(1000).tuned
    assert "was faster" not in plan_of(2000).kept_because
    with no_split_k():
        assert not plan_of(1000).kept_because


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"m_range": [9, 8]}, "m_range must be two positive integers, the least first"),
        ({"m_range": 8}, "m_range must be"),
        ({"torch_wins": "yes"}, "torch_wins must be true or false"),
    ],
)
def test_a_damaged_range_is_named(tmp_path, change, message):
    document = json.loads(VERSION_1.read_text()) | {"range_entries": [RANGED | change]}
    (tmp_path / "bad.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match=f"range entry 1, {message}"):
        load_tuning(tmp_path / "bad.json")


def route_of(calls=1, **changes):
    problem = {"epilogue": "linear"} | ENTRY | changes
    key = {name: problem.get(name, "") for name in tuning_file.PROBLEM}
    shape = {name: problem[name] for name in ("batch", "m", "n", "k")}
    fields = {"op": "mm", "dtype": torch.bfloat16, "kernel": None, "calls": calls}
    return Route(**fields, **shape, _problems=((key, calls),))


@given(st.lists(st.integers(1, 5000), min_size=1))
def test_every_m_that_ran_is_served_and_counted_once(rows):
    cases = list(workload.cases_of(route_of(calls, m=m) for m, calls in Counter(rows).items()))
    assert sum(case.calls for case in cases) == len(rows)
    assert all(any(low <= m <= high for low, high in (c.m_range for c in cases)) for m in rows)
    assert all(0.87 * c.m <= c.m_range[0] + 1 and c.m_range[1] <= 1.15 * c.m + 1 for c in cases)


def test_nearby_batches_are_tuned_once_at_the_most_frequent():
    routes = [route_of(m=1000), route_of(5, m=960), route_of(m=500), route_of(m=990, b="row")]
    found = [(case.m, case.b, case.calls) for case in workload.cases_of(routes)]
    assert found == [(960, "col", 6), (500, "col", 1), (990, "row", 1)]


FORMS = st.sampled_from(["row", "col", "row-unaligned", "col-unaligned", "strided"])
SIZES = st.integers(2, 40)


@given(st.sampled_from([1, 3]), SIZES, SIZES, SIZES, FORMS, FORMS, st.booleans())
def test_a_route_is_timed_on_operands_of_its_own_forms(batch, m, n, k, a, b, c):
    route = route_of(batch=batch, m=m, n=n, k=k, a=a, b=b, c=c, out_dtype="float32")
    (case,) = workload.cases_of([route])
    assert key_of(case) == route._problems[0][0]


def key_of(case):
    return planned_call(**case.arguments("meta")).candidates_on_arch(90)[0].tuning_key()


@pytest.mark.parametrize(
    "changes",
    [
        {"groups": "m", "batch": 4},
        {"groups": "m", "batch": 1},
        {"groups": "k", "batch": 4, "a": "col", "b": "row"},
        {"dtype": "float8_e4m3fn", "a_scale": "1x128", "b_scale": "128x128"},
        {"dtype": "float8_e4m3fn", "a_scale": "MxK", "b_scale": "1xK", "out_dtype": "float32"},
        {"dtype": "int8", "a_scale": "MxK", "b_scale": "NxK", "out_dtype": "int32"},
    ],
    ids=str,
)
def test_so_is_one_with_groups_or_scales(changes):
    (case,) = workload.cases_of([route := route_of(**changes)])
    assert key_of(case) == route._problems[0][0]


@pytest.mark.parametrize("budget", [0, -1, float("nan")])
def test_a_budget_must_be_positive(tmp_path, budget):
    with pytest.raises(ValueError, match="budget_s must be a positive number"):
        tune((8, 8, 8), tmp_path / "tuning.json", budget_s=budget)


def routes_of(step):
    routed(clear=True)
    with enabled():
        step()
    return routed(kept=True, clear=True)


@pytest.mark.gpu
def test_from_a_training_step_to_its_file(tmp_path):
    weight = integers(264, 128, dtype=torch.half).clone().requires_grad_()

    def step(rows):
        x = integers(rows, 128, dtype=torch.half).clone().requires_grad_()
        torch.nn.functional.linear(x, weight).square().sum().backward()
        return x.detach()

    routes = routes_of(lambda: (step(400), weight.detach().cfloat() @ weight.T.detach().cfloat()))
    with enabled():
        results = tune(routes, tmp_path / "tuning.json", budget_s=60)
    assert routed(kept=True) == []
    shapes = {(1, 400, 264, 128), (1, 400, 128, 264), (1, 264, 128, 400)}
    assert {result.shape for result in results} == shapes
    assert all(result.torch_us > 0 and result.m_range for result in results)
    assert load_tuning(tmp_path / "tuning.json") == 3
    x = step(391)
    assert explain(x, weight.T).tuned
    assert_exact(cutlass_ops.gemm(x, weight.T.detach()), reference(x, weight.T.detach()))


@pytest.mark.gpu
def test_a_shape_that_torch_wins_is_left_to_it(tmp_path, monkeypatch):
    a = integers(512, 512, dtype=torch.half)
    routes = routes_of(lambda: a @ a)

    def only_the_direct_kernel(search, seconds):
        search.entrants = [e for e in search.entrants if "direct" in e.fields["kernel"]]

    monkeypatch.setattr(Search, "allow", only_the_direct_kernel)
    (result,) = tune(routes, tmp_path / "tuning.json")
    assert result.torch_wins
    load_tuning(tmp_path / "tuning.json")
    (route,) = routes_of(lambda: a[:500] @ a)
    assert (route.kernel, route.reason) == (None, "torch was faster when this shape was tuned")
    with enabled(everything=True):
        a @ a
    assert routed()[0].kernel == result.plan.kernel


@pytest.mark.gpu
def test_the_budget_goes_where_the_time_is(tmp_path, capsys):
    a = integers(512, 4096, dtype=torch.half)
    often, *rare = routes_of(lambda: [a[:64, :k] @ a[:, :k].T for k in [8, 8, *range(16, 999, 8)]])
    often = replace(often, _problems=((often._problems[0][0], 10_000),))
    start = time.monotonic()
    results = tune([*rare, often], tmp_path / "tuning.json", budget_s=2)
    assert time.monotonic() - start < 20
    assert results[0].shape == (1, 64, 512, 8) and len(results) < 10
    assert "no time is left for" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:tune")
def test_routes_of_groups_and_of_8_bits_are_tuned(tmp_path):
    needs_hopper()
    a, b = integers(256, 128, dtype=torch.bfloat16), integers(2, 64, 128, dtype=torch.bfloat16).mT
    offsets, x = torch.tensor([100, 256], device="cuda").int(), a.to(torch.int8)
    routes = routes_of(lambda: (torch._grouped_mm(a, b, offsets), torch._int_mm(x, x[:64].T)))
    assert (
        len(tune(routes, tmp_path / "tuning.json", budget_s=30))
        == 2
        == load_tuning(tmp_path / "tuning.json")
    )
    assert (
        explain(a, b, offsets=offsets).tuned and explain(x, x[:64].T, out_dtype=torch.int32).tuned
    )
