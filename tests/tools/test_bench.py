"""The benchmark's shapes, checks, reports and command line."""

import json
from functools import partial

import pytest
import torch

from cutlass_ops import explain, gemm
from cutlass_ops.__main__ import main
from cutlass_ops._bench import cases, groups, report, trainers
from cutlass_ops._bench.accuracy import Yardstick
from cutlass_ops._bench.peers import PEERS
from cutlass_ops._bench.training import decoder
from cutlass_ops._measure import timing

SUITE = {case.label: case for case in cases.suite()}


@pytest.mark.parametrize(
    ("label", "floor_us"),
    [
        ("large/cube4096-bf16", 139.0),
        ("with-c/lora-up", 176.7),
        ("fp64/wgrad", 576.9),
        ("tf32/wgrad", 78.2),
    ],
)
def test_the_floor_of_an_h100(label, floor_us):
    case = SUITE[label]
    with case.precision():
        plan = explain(*case.operands("meta"), arch=90, **case.options)
    assert plan.floor_us == pytest.approx(floor_us, rel=0.005)


def test_the_suite_has_heads_middling_batches_and_ragged_shapes():
    assert {"head", "mid-m", "ragged"} <= {case.group for case in SUITE.values()}


def test_each_contender_is_timed_alone(monkeypatch):
    """A run takes 2 ms. No other contender's may come between a rest and the run that is timed."""
    log = []

    def start(work):
        first = len(log)
        work()
        runs = len(log) - first
        log.append("timed")
        return lambda: 2000.0 * runs

    monkeypatch.setattr(timing, "start", start)
    monkeypatch.setattr(timing.time, "sleep", log.append)
    works = [timing.Work(partial(log.append, name), calls=4) for name in "AB"]
    log.clear()
    assert timing.burst(works) == [500, 500]
    assert log == [0.02, "A", "A", "timed", 0.02, "B", "B", "timed"] * 7
    log.clear()
    assert timing.sustained(works) == [500, 500]
    assert log == [entry for name in "ABBA" for entry in [*name * (200 + 75), "timed"]]


@pytest.mark.gpu
def test_a_product_that_memory_binds_does_not_beat_the_cards_floor():
    inputs = SUITE["deep-k/gram64"].rotation()
    work = timing.captured_for(timing.GRAPH_US, gemm, inputs)
    floor_us = explain(*inputs[0]).floor_us
    assert floor_us < timing.one_burst(work)
    assert floor_us > SUITE["deep-k/gram64"].input_bytes / 1e7


@pytest.mark.gpu
def test_held_sms_are_really_held():
    sms = torch.cuda.get_device_properties().multi_processor_count
    a = torch.randn(4096, 4096, device="cuda").half()
    work = timing.captured_for(timing.GRAPH_US, gemm, [(a, a)])
    assert timing.one_burst(work, held_sms=sms * 3 // 4) > 2 * timing.one_burst(work)
    with pytest.raises(RuntimeError, match="cannot work beside"):
        timing.one_burst(work, held_sms=sms)


def test_the_report_gives_each_condition(tmp_path):
    records = [
        {"group": "large", "ratio": r, "burst": r, "beside_16": r / 2, "correct": True}
        for r in (1, 4)
    ]
    summary = report.summarize(records)
    assert summary["large"]["beside_16"] == {"geometric_mean": 1, "lowest": 0.5, "highest": 2}
    assert report.heading(records[0]).split() == ["group", "burst", "beside", "16"]
    assert "2.000 (1.00 to 4.00)    1.000 (0.50 to 2.00)" in report.summary_table(summary)
    report.draw(records, "title", tmp_path / "chart.svg")
    assert "beside 16" in (tmp_path / "chart.svg").read_text()


def test_operands_have_the_cases_layout():
    a, b, c = SUITE["with-c/wgrad-fp32-acc"].operands("meta")
    assert (a.stride(), b.stride(), c.dtype) == ((1, 4096), (4096, 1), torch.float32)


def test_random_shapes_follow_the_seed():
    assert cases.random_cases(50, 1) == cases.random_cases(50, 1) != cases.random_cases(50, 2)


def test_the_yardstick_rejects_one_wrong_element():
    case = SUITE["tiny/conv1d"]
    operands = case.operands("cpu")
    yardstick, result = Yardstick(case, operands), case.with_torch(*operands)
    assert yardstick.accepts(result)
    for wrong in (result[5, 7] + 0.25, torch.nan):
        result[5, 7] = wrong
        assert not yardstick.accepts(result)


def test_groups_are_uneven_and_some_are_empty():
    by_label = {case.label: case for case in groups.cases()}
    forward, of_weights = by_label["fwd/qwen3_up"], by_label["wgrad/qwen3_up"]
    assert torch.equal(forward.sizes, of_weights.sizes) and forward.sizes.sum() == forward.m
    assert (forward.sizes == 0).sum() == 8 and forward.sizes.max() > 2 * forward.sizes.median()
    assert [own.shape for own in of_weights.operands("meta")[:2]] == [(1536, 65536), (65536, 2048)]


def test_the_report(tmp_path):
    records = [
        {"group": "large", "name": "fast", "ratio": 4.0, "correct": True},
        {"group": "large", "name": "slow", "ratio": 0.25, "correct": False},
    ]
    assert report.summarize(records)["large"] == {
        "shapes": 2,
        "geometric_mean": 1,
        "lowest": 0.25,
        "highest": 4,
    }
    assert ["WRONG" in report.line(record) for record in records] == [False, True]
    report.draw(records, "title", tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "huge"], "no shape matches 'huge'.*large"),
        (["--json", "missing/folder/results.json"], "a folder that exists"),
        (["--json", "shapes.csv"], "put shapes before it"),
        (["8x8x8", "--mode", "models"], "takes no shapes"),
        (["8x8x8", "--mode", "host"], "times addmm: give --c"),
        (["--peers", "deepgemm"], "only for --mode grouped"),
        (["--mode", "steps", "--peers", "compile"], "takes --stacks"),
        (["--chart", "chart.txt"], "must be a .png or .svg"),
    ],
)
def test_bad_arguments_stop_it_before_any_timing(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["bench", *arguments])


def test_the_compiled_peer_can_read_the_precision_as_autotuning_does(monkeypatch):
    read = torch.get_float32_matmul_precision
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda *operands: read())
    case = SUITE["tf32/wgrad"]
    with case.precision():
        assert PEERS["compile"](case)(None, None, None) == "high"
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert read() == "highest"


@pytest.mark.gpu
@pytest.mark.parametrize(
    "arguments",
    [
        ["--only", "tiny/conv1d", "--peers", "cublaslt"],
        ["--dtype", "tf32", "256x256x256", "--peers", "compile", "--conditions", "burst"],
        ["--mode", "random", "--count", "2", "--conditions", "beside_1", "burst"],
        ["--mode", "selection", "--count", "2"],
        ["--mode", "layers", "--count", "1"],
        ["--mode", "routed", "--count", "3", "--conditions", "burst"],
        ["--mode", "routed-scaled", "--count", "5", "--conditions", "burst"],
        ["--dtype", "fp32", "64x123x6"],
        ["--mode", "host", "--only", "tiny"],
        ["--mode", "sweep", "--only", "2048-2048/65", "--conditions", "burst"],
        ["--mode", "cliffs", "--only", "sliced-x", "scalar-c"],
        ["--mode", "models", "--only", "linear", "mlp"],
        ["--mode", "grouped", "--only", "decode_down", "--conditions", "burst"],
        ["--mode", "scaled", "--only", "decode64-up", "--conditions", "burst"],
        ["--mode", "gram", "--only", "2048x8192", "--conditions", "burst"],
        ["--mode", "invariant", "--only", "4096-4096/16", "--conditions", "burst"],
        ["--mode", "wmma", "--only", "wmma-*", "mma"],
    ],
    ids=" ".join,
)
def test_each_mode_writes_json(arguments, capsys):
    assert main(["bench", "--quick", "--json", *arguments]) == 0
    records = json.loads(capsys.readouterr().out)["records"]
    assert records
    assert all(record["correct"] and record["ratio"] > 0 for record in records)


@pytest.mark.parametrize("job", trainers.JOBS, ids=lambda job: job.name)
def test_a_trainers_steps_are_timed_and_checked(job):
    pytest.importorskip("trl")
    config = decoder("llama", 1, 64, 64, 8, vocab_size=384)
    small = job._replace(config=config, lengths=dict.fromkeys(job.lengths, 9))
    record = trainers.measure(small, "cpu")
    assert record["correct"] and record["ratio"] > 0
