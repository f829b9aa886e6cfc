"""tune(), and its search among the plans."""

import warnings
from functools import partial

import pytest
import torch
from test_tuning import _nothing_stays_loaded  # noqa: F401

import cutlass_ops
from cutlass_ops import explain, load_tuning, tune
from cutlass_ops._ops.call import call_of
from cutlass_ops._planning.search import Search
from support import check, integers, meta, no_split_k


@pytest.mark.parametrize(
    ("shapes", "name", "message"),
    [
        ([(8, 8)], "t.json", "not of the form MxNxK"),
        ("shapes.csv", "t.json", "neither a shape such as 64x123x6 nor a file"),
        ((torch.ones(0, 8), torch.ones(8, 8)), "t.json", "empty product"),
        ((8, 8, 8), "missing/t.json", "not a file in a folder"),
    ],
)
def test_bad_arguments_stop_tune_before_any_timing(tmp_path, shapes, name, message):
    with pytest.raises(ValueError, match=message):
        tune(shapes, tmp_path / name)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ((8, 8, 8), {"activation": "tanh"}, "activation.*'tanh'"),
        ((8, 8, 8), {"backward": True}, "activation"),
        ((meta(8, 8), meta(8, 8)), {"activation": "gelu", "backward": True}, "inputs"),
    ],
)
def test_a_call_that_no_layer_makes_stops_tune_before_any_timing(
    tmp_path, shapes, options, message
):
    with pytest.raises((ValueError, RuntimeError), match=message):
        tune(shapes, tmp_path / "tuning.json", **options)


@pytest.mark.gpu
def test_tune_saves_winners_that_gemm_runs_once_they_are_loaded(tmp_path, capsys):
    a, b = integers(200, 301, dtype=torch.half, offset=1), integers(301, 72, dtype=torch.half)
    x, y = integers(3, 16, 8), integers(3, 8, 24)
    path = tmp_path / "tuning.json"
    results = tune([(a, b), (3, 16, 24, 8)], path, dtype=torch.float32)
    assert "tune 2/2" in capsys.readouterr().err
    assert all(0 < result.us <= result.before_us for result in results)
    counts = [len(call_of(*operands).candidates_on_gpu(0)) for operands in [(a, b), (x, y)]]
    assert [result.plans_timed for result in results] == counts
    assert not explain(a, b).tuned

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert load_tuning(path) == 2
    for operands, result in zip([(a, b), (x, y)], results, strict=True):
        plan = explain(*operands)
        assert plan.tuned and cutlass_ops.Plan.__str__(plan) == str(result.plan)
        check(*operands)


@pytest.mark.gpu
@no_split_k()
def test_tune_says_when_a_setting_narrows_its_choice(tmp_path):
    with pytest.warns(UserWarning, match="with split-K forbidden"):
        (result,) = tune((16, 16, 4096), tmp_path / "tuning.json", progress=False)
    assert result.plan.split_k == 1


@pytest.mark.gpu
def test_only_a_product_that_reaches_the_power_limit_is_judged_there():
    square, row = integers(4096, 4096, dtype=torch.half), integers(1, 4096, dtype=torch.half)
    assert Search([{"a": square, "b": square}]).condition == "sustained"
    assert Search([{"a": row, "b": square}]).condition == "burst"


@pytest.mark.gpu
def test_single_runs_rank_every_plan():
    search = Search([{"a": integers(1024, 1024), "b": integers(1024, 1024)}])
    ranked = search.by_single_runs()
    assert set(ranked) == set(search.entrants)
    assert "direct" not in ranked[0].fields["kernel"]


@pytest.mark.gpu
def test_a_plan_that_runs_out_of_memory_in_a_graph_is_passed_over(monkeypatch):
    search = Search([{"a": integers(256, 512), "b": integers(512, 256)}])
    chosen, *others = search.entrants[:4]
    runner = search._runner

    def starve(*starved):
        def run(entrant, call):
            runner(entrant)(call)
            if any(entrant is e for e in starved) and torch.cuda.is_current_stream_capturing():
                raise torch.OutOfMemoryError

        monkeypatch.setattr(search, "_runner", lambda entrant: partial(run, entrant))

    starve(others[0])
    search.screen([*others, chosen])
    assert [entrant.us is None for entrant in others] == [True, False, False]
    starve(*others)
    assert search.final(3, 1000)[0] is chosen
    starve(chosen)
    with pytest.raises(torch.OutOfMemoryError):
        search.screen([chosen])
