"""Tuning files, and the plans that they lead to."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import cutlass_ops
from cutlass_ops import explain, load_tuning, tune, unload_tuning
from cutlass_ops._planning import tuning, tuning_file
from cutlass_ops._planning.menu import nearest
from menu.rows import MENU
from support import STORED, integers, meta, no_split_k

VERSION_1 = STORED / "tuning_v1.json"
(ENTRY,) = json.loads(VERSION_1.read_text())["entries"]
FUSED = ENTRY | {
    "kernel": "sm90_bf16_pingpong_128x192x64_rc",
    "swap": False,
    "tile": [128, 192, 64],
    "split_k": 1,
    "epilogue": "activate",
    "activation": "gelu",
    "fused": True,
}
ALL_LISTS = STORED / "tuning_v1_all_lists.json"
OLD_FUSED = json.loads(ALL_LISTS.read_text())["fused_entries"][0]


@pytest.fixture(autouse=True)
def _nothing_stays_loaded():
    yield
    unload_tuning()


@pytest.fixture
def h100(monkeypatch):
    """Files load onto the typical sm90, which `explain` can ask about."""
    whole_menu = [replace(kernel, built=True) for kernel in cutlass_ops.kernels()]
    monkeypatch.setattr(tuning, "_gpu_names", lambda: {-90: ENTRY["gpu"]})
    monkeypatch.setattr(tuning, "kernels", lambda: whole_menu)


def plan_of(m=1024, b_order="col", c=None, **options):
    a = torch.empty(m, 2048, dtype=torch.bfloat16, device="meta")
    b = a.new_empty(512, 2048).T if b_order == "col" else a.new_empty(2048, 512)
    return explain(a, b, c and a.new_empty(c), arch=90, **options)


def file_of(folder, *entries):
    tuning_file.add(folder / "tuning.json", list(entries))
    return folder / "tuning.json"


def test_a_version_1_file_gives_its_plan_to_its_problem_alone(h100):
    assert not plan_of().tuned
    assert load_tuning(VERSION_1) == 1
    for plan in (plan_of(), plan_of(c=(512,))):
        assert (plan.tuned, plan.kernel, plan.swap, plan.split_k) == (
            True,
            ENTRY["kernel"],
            True,
            3,
        )
        assert "when this shape was tuned" in str(plan)
    others = [plan_of(m=1032), plan_of(b_order="row"), plan_of(c=(1024, 512)), plan_of(split_k=2)]
    assert not any(plan.tuned for plan in others)
    unload_tuning()
    assert not plan_of().tuned


@no_split_k()
def test_a_tuned_split_gives_way_when_torch_forbids_it(h100, tmp_path):
    load_tuning(VERSION_1)
    assert (plan_of().tuned, plan_of().split_k) == (False, 1)
    load_tuning(file_of(tmp_path, ENTRY | {"split_k": 1}))
    assert (plan_of().tuned, plan_of().split_k) == (True, 1)


def test_a_tuned_shape_is_routed_off_hopper_too(h100, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "_gpu_names", lambda: {-80: ENTRY["gpu"]})
    a, b = meta(1024, 2048), meta(512, 2048).T
    assert "not tuned" in explain(a, b, arch=80).kept_because
    load_tuning(file_of(tmp_path, ENTRY | {"kernel": explain(a, b, arch=80).kernel}))
    assert not explain(a, b, arch=80).kept_because


def test_a_file_past_the_limit_is_neither_read_nor_written(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="too large: a tuning file may hold up to 64 MiB"):
        load_tuning("/dev/zero")
    monkeypatch.setattr(tuning_file, "MOST_MEBIBYTES", 1)
    path = file_of(tmp_path, ENTRY)
    with pytest.raises(ValueError, match="is full"):
        file_of(tmp_path, *(ENTRY | {"m": m} for m in range(1, 5000)))
    assert tuning_file.read(path)["entries"] == [ENTRY]


def test_a_plan_that_is_no_longer_listed_keeps_its_kernel(h100, tmp_path):
    load_tuning(file_of(tmp_path, ENTRY | {"split_k": 31, "tile": [1, 2, 3], "cluster": [7, 7]}))
    assert (plan_of().kernel, plan_of().cluster) == (ENTRY["kernel"], (1, 1))


@pytest.mark.filterwarnings("error")
def test_a_file_whose_kernels_have_left_the_menu_opens_whole_and_runs_the_nearest(h100):
    path = STORED / "tuning_v1_old_kernels.json"
    entries, plans = json.loads(path.read_text())["entries"], []
    assert not {entry["kernel"] for entry in entries} & {row.name for row in cutlass_ops.kernels()}
    assert load_tuning(path) == len(entries)
    for entry in entries:
        a, b = (
            meta(*shape[:: 1 if order == "row" else -1], dtype=getattr(torch, entry["dtype"]))
            for shape, order in (((entry["m"], 2048), entry["a"]), ((2048, 512), entry["b"]))
        )
        a, b = (own if entry[name] == "row" else own.T for name, own in (("a", a), ("b", b)))
        precision = "tf32" if entry["precision"] == "tf32" else None
        plans.append(explain(a, b, arch=90, precision=precision))
    assert all(plan.tuned for plan in plans) and plans[4].cluster == (2, 1)
    assert [plan.kernel for plan in plans] == [
        "sm90_f16_pingpong_128x128x64_cr",
        "sm90_bf16_cooperative_128x256x64_rr",
        "sm90_tf32_streamk_128x256x32_cc",
        "sm90_f64_dmma_128x64x16_w64x32x16_rc",
        "sm90_bf16_pingpong_128x192x64_rc",
        "sm90_bf16_cooperative_128x256x64_cc",
        "sm90_f16_pingpong_64x32x128_rc",
        "sm90_bf16_cooperative_256x192x64_rr",
    ]


def test_any_row_could_leave_the_menu_for_one_like_it():
    menu = cutlass_ops.kernels()
    for row in menu:
        assert nearest(row.name, menu) == row
        found = nearest(row.name, [replace(own, name=own.name + "_") for own in menu])
        assert row.kind == "stock" or (found.kind, found.tile, found.layouts, found.variant) == (
            row.kind,
            row.tile,
            row.layouts,
            row.variant,
        )


@pytest.mark.filterwarnings("error")
def test_an_entry_for_a_row_that_the_build_leaves_out_runs_the_nearest(h100, tmp_path, monkeypatch):
    spare = {row.name for row in MENU if row.spare and not row.variant}
    built = [replace(row, built=row.name not in spare) for row in cutlass_ops.kernels()]
    monkeypatch.setattr(tuning, "kernels", lambda: built)
    for name in (own for own in spare if "_bf16_" in own):
        assert load_tuning(file_of(tmp_path, ENTRY | {"kernel": name})) == 1
        assert "_128x128x32" not in name or "_128x128x64" in plan_of().kernel
        assert (
            plan_of().tuned and plan_of().kernel not in spare and plan_of().kernel[-2:] == name[-2:]
        )


def test_a_kernel_that_cannot_run_the_problem_is_not_used(h100, tmp_path):
    load_tuning(file_of(tmp_path, ENTRY | {"kernel": "sm70_f64_direct"}))
    assert not plan_of().tuned


def test_entries_that_do_not_apply_are_skipped_with_one_warning(h100, tmp_path):
    unusable = [{"gpu": "Tesla T4"}, {"gpu": "Tesla T4", "m": 1}, {"kernel": "newer", "m": 2}]
    path = file_of(tmp_path, ENTRY, *(ENTRY | change for change in unusable))
    with pytest.warns(
        UserWarning, match=r"3 of 4.*2 for another GPU \(Tesla T4\).*like none"
    ) as got:
        assert load_tuning(path) == 1
    assert len(got) == 1
    assert plan_of().tuned


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved(h100, tmp_path, encoding):
    (tmp_path / "saved.json").write_text(VERSION_1.read_text(), encoding, newline="\r\n")
    assert load_tuning(tmp_path / "saved.json") == 1


def with_fused_entries(entries):
    return lambda text: json.dumps(json.loads(text) | {"fused_entries": entries})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:150], "damaged: it is not JSON"),
        (lambda text: "", "damaged: it is not JSON"),
        (lambda text: "[]", "not a tuning file"),
        (lambda text: text.replace('"version": 1', '"version": 3'), "format version 3.*Upgrade"),
        (
            lambda text: text.replace('"version": 1', '"version": 2').replace(
                '"c":', '"groups": "n", "c":'
            ),
            "entry 1, groups must be one of m, k",
        ),
        (lambda text: text.replace('"version": 1', '"version": "1"'), "its version is '1'"),
        (lambda text: text.replace("entries", "plans"), "no list of entries"),
        (lambda text: text.replace('"m": 1024', '"m": -1'), "entry 1, m must be a positive"),
        (lambda text: text.replace('"cluster": [1, 1], ', ""), "entry 1, cluster must be"),
        (with_fused_entries({}), "no list of fused_entries"),
        (with_fused_entries([ENTRY]), "fused entry 1, activation must be one of relu"),
        (with_fused_entries([OLD_FUSED | {"activation": ""}]), "fused entry 1, activation must"),
        (with_fused_entries([OLD_FUSED | {"backward": 0}]), "fused entry 1, backward must be true"),
        (
            with_fused_entries([OLD_FUSED, OLD_FUSED | {"fused": None}]),
            "fused entry 2, fused must be",
        ),
        (with_fused_entries([OLD_FUSED | {"k": 0}]), "fused entry 1, k must be a positive"),
    ],
)
def test_a_damaged_file_is_named_and_left_alone(h100, tmp_path, damage, message):
    load_tuning(VERSION_1)
    path, text = tmp_path / "bad.json", damage(VERSION_1.read_text())
    path.write_text(text)
    for use in (load_tuning, lambda path: tune("8x8x8", path)):
        with pytest.raises(ValueError, match=f"bad.json.*{message}"):
            use(path)
    assert path.read_text() == text
    assert plan_of().tuned


def test_adding_keeps_other_entries_and_unknown_fields(tmp_path):
    other = ENTRY | {"gpu": "Tesla T4", "note": "mine"}
    path = file_of(tmp_path, other, ENTRY)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"owner": "me"}))
    path.chmod(0o640)
    document = tuning_file.read(file_of(tmp_path, ENTRY | {"split_k": 1}))
    assert (document["owner"], document["entries"]) == ("me", [other, ENTRY | {"split_k": 1}])
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_new_file_has_one_list_and_leaves_out_what_goes_without_saying(tmp_path):
    as_tune_gives_it = ENTRY | {"epilogue": "linear", "groups": "", "fused": False, "m_range": None}
    document = json.loads(file_of(tmp_path, as_tune_gives_it, FUSED).read_text())
    assert document == {"format": "cutlass_ops tuning", "version": 2, "entries": [ENTRY, FUSED]}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_added_to", [False, True])
def test_each_list_of_version_1_opens_whole(h100, tmp_path, is_added_to):
    path = shutil.copy(ALL_LISTS, tmp_path / "tuning.json")
    if is_added_to:
        document = json.loads(file_of(tmp_path, ENTRY | {"m": 8}).read_text())
        assert (
            document.keys() == {"format", "version", "entries"}
            and document["entries"][1]["us"] == 7.5
        )
    assert load_tuning(path) == 4 + is_added_to
    backward = plan_of(b_order="row", c=(1024, 512), activation="gelu", backward=True)
    plans = [plan_of(), plan_of(activation="gelu"), backward, plan_of(2200)]
    assert all(plan.tuned for plan in plans) and [plan.fused for plan in plans] == [0, 1, 1, 0]
    assert [plan.kernel[-13:] for plan in plans[1:3]] == ["128x192x64_rc", "128x192x64_rr"]
    assert "torch was faster" in plans[3].kept_because


def test_a_fused_entry_serves_its_activation_and_direction_alone(h100, tmp_path):
    assert load_tuning(file_of(tmp_path, FUSED)) == 1
    plan = plan_of(c=(512,), activation="gelu")
    assert (plan.tuned, plan.kernel, plan.fused) == (True, FUSED["kernel"], True)
    backward = {"b_order": "row", "c": (1024, 512), "activation": "gelu", "backward": True}
    assert not any(p.tuned for p in [plan_of(), plan_of(activation="silu"), plan_of(**backward)])

    name = FUSED["kernel"].replace("_rc", "_rr")
    entry = FUSED | {"b": "row", "c": True, "epilogue": "dactivate", "kernel": name}
    assert load_tuning(file_of(tmp_path, entry)) == 2
    plan = plan_of(**backward)
    assert (plan.tuned, plan.kernel, plan.fused) == (True, name, True)
    assert not plan_of(**backward | {"backward": False}).tuned


def test_a_plain_entry_serves_a_layer_if_it_can_fuse_and_a_fused_one_comes_first(h100, tmp_path):
    load_tuning(VERSION_1)
    assert not plan_of(activation="gelu").tuned
    load_tuning(file_of(tmp_path, FUSED | {"epilogue": "linear", "activation": "", "fused": False}))
    plan = plan_of(activation="gelu")
    assert (plan.tuned, plan.kernel, plan.fused) == (True, FUSED["kernel"], True)

    unfused = ENTRY | {"epilogue": "activate", "activation": "gelu"}
    assert load_tuning(file_of(tmp_path, unfused)) == 2
    plan = plan_of(activation="gelu")
    assert (plan.tuned, plan.kernel, plan.fused) == (True, ENTRY["kernel"], False)
    assert plan_of().kernel == FUSED["kernel"]


def test_a_layer_that_cannot_fuse_takes_its_bare_products_entry(h100, tmp_path):
    name = "sm90_f32_dmma_32x32x64_w32x32x16_rc"
    wide = {"dtype": "float32", "out_dtype": "float32", "kernel": name}
    load_tuning(file_of(tmp_path, ENTRY | wide))
    m, n, k = (ENTRY[extent] for extent in "mnk")
    a, b, inputs = (torch.empty(shape, device="meta") for shape in [(m, k), (n, k), (m, n)])
    for c, backward in [(None, False), (inputs, True)]:
        plan = explain(a, b.T, c, arch=90, activation="gelu", backward=backward)
        assert (plan.tuned, plan.kernel, plan.fused) == (True, name, False)


def test_fused_entries_that_do_not_apply_are_counted_with_the_rest(h100, tmp_path):
    with pytest.warns(UserWarning, match="skipped 1 of 3 entries"):
        assert load_tuning(file_of(tmp_path, ENTRY, FUSED, FUSED | {"gpu": "Tesla T4"})) == 2


def test_writers_at_once_lose_nothing(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(lambda m: file_of(tmp_path, ENTRY | {"m": m}), range(1, 41)))
    assert len(tuning_file.read(path)["entries"]) == 40


def test_a_write_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    before = file_of(tmp_path, ENTRY).read_text()

    def full_disk(_):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        file_of(tmp_path, ENTRY | {"m": 8})
    assert [path.read_text() for path in tmp_path.iterdir()] == [before]


@pytest.mark.gpu
def test_loading_changes_the_kernel_of_a_thread_that_has_run_the_shape(tmp_path):
    a, b = (integers(*shape, dtype=torch.bfloat16) for shape in [(1024, 2048), (512, 2048)])
    entry = ENTRY | {"gpu": torch.cuda.get_device_name(), "kernel": "sm70_bf16_direct"}

    def kernel_run():
        cutlass_ops.routed(clear=True)
        with cutlass_ops.enabled(everything=True):
            a @ b.T
        return cutlass_ops.routed()[0].kernel

    with ThreadPoolExecutor(1) as pool:
        automatic = pool.submit(kernel_run).result()
        load_tuning(file_of(tmp_path, entry))
        assert pool.submit(kernel_run).result() == entry["kernel"] != automatic
        unload_tuning()
        assert pool.submit(kernel_run).result() == automatic
