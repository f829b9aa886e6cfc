"""The command line, and the shapes that it reads."""

import json
import subprocess
import sys

import pytest
import torch

from cutlass_ops import kernels
from cutlass_ops.__main__ import main
from cutlass_ops._measure.shapes import read_table

COMMANDS = ["info", "kernels", "explain", "tiles", "tune", "bench", "flags"]
CLEAN = "m,n,k,dtype,b\n64,123,6,fp16,col\n16384,768,3072,bf16,row\n"


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in arguments else output

    return run


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "--json" in capsys.readouterr().out


def test_info(run):
    assert run("info", "--json")["torch"] == torch.__version__
    assert all(word in run("info") for word in ("CUTLASS", "driver", "built for", "GPUs"))


def test_kernels(run):
    assert [row["name"] for row in run("kernels", "--json")] == [row.name for row in kernels()]
    heading, *rows = run("kernels", "direct", "--dtype", "half").splitlines()
    assert heading.split()[:2] == ["name", "dtype"]
    assert [row.split()[:2] for row in rows] == [["sm70_f16_direct", "float16"]]


def test_explain(run, tmp_path):
    (tmp_path / "shapes.csv").write_text(CLEAN)
    given = ["explain", "8x64x123x6", tmp_path / "shapes.csv", "--arch", 80, "--dtype", "fp64"]
    plans = run(*given, "--json")
    assert [plan["kernel"].split("_")[1] for plan in plans] == ["f64", "f16", "bf16"]
    assert [plan["problem"]["batch"] for plan in plans] == [8, 1, 1]
    assert run(*given).count("a typical sm80") == 3


def test_explain_gives_a_layers_product_its_own_operands(run):
    given = ["explain", "8192x3072x768", "--arch", 90, "--activation", "silu"]
    for more, layouts in [([], "_rc"), (["--backward"], "_rr")]:
        (plan,) = run(*given, *more, "--json")
        assert plan["fused"] and plan["kernel"].endswith(layouts) and not plan["repack"]
    assert "with c, silu backward" in run(*given, "--backward")
    assert run(*given, "--b", "row", "--json")[0]["problem"]["b"] == "row"


def test_tiles(run):
    shape = ["tiles", "--threadblock", "64x32x64", "--b", "row"]
    assert "A nearby legal shape" in run(*shape, "--warp", "32x16x64", status=1)
    assert run(*shape, "--warp", "32x32x64", "--json") == {"legal": True, "reasons": []}
    assert [32, 32, 64] in [tile["warp"] for tile in run(*shape, "--json")]
    assert "cooperative" in run("tiles", "--arch", 90)


@pytest.mark.parametrize("instruction", [[], ["--instruction", "64x128x16"]], ids=str)
def test_tiles_gives_a_verdict_on_a_3x_shape(run, instruction):
    given = ["tiles", "--arch", 90, *instruction, "--threadblock"]
    assert run(*given, "128x128x64") == "Legal.\n"
    assert "in multiples of 64" in run(*given, "96x128x64", status=1)


@pytest.mark.gpu
def test_tune(run, tmp_path):
    path = tmp_path / "tuning.json"
    assert "load_tuning" in run("tune", "64x123x6", "--dtype", "tf32", "-o", path)
    assert run("tune", "8x8x8", "-o", path, "--json")[0]["shape"] == [1, 8, 8, 8]
    command = [sys.executable, "-m", "cutlass_ops", "explain", "64x123x6", "--dtype", "tf32"]
    assert "was tuned" in subprocess.check_output([*command, "--tuning", path], text=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("explain 64x123", "not of the form MxNxK"),
        ("explain 64x0x6", "N must be a whole number"),
        ("explain missing.csv", "neither a shape"),
        ("explain 8x8x8 --dtype int8", "dtype must be one of fp16"),
        ("explain 8x8x8 --arch 61", "arch must be one of"),
        (f"explain 8x8x8 --arch {10**20}", "arch must be one of"),
        (f"explain 8x8x8 --split-k -{10**20}", "split_k must be 1 or more"),
        (f"explain 8x8x{10**30}", "K must be a whole number"),
        ("explain /dev/zero", "too large: a shapes file may hold up to 8 MiB"),
        (f"tiles --threadblock 64x64x{10**400} --warp 32x32x32", "up to 2147483647"),
        (f"tiles --arch 90 --stages {10**400}", "stages must be a positive integer up to"),
        ("explain 8x8x8 --kernel best", "no kernel is named 'best'"),
        ("explain 8x8x8 --backward", "activation"),
        ("tune 8x8x8 --backward", "activation"),
        ("tune 8x8x8 --activation relu --out fp32", "dtype"),
        ("explain 8x8x8 --tuning missing.json", "No such file"),
        ("tiles --threadblock 8x8 --warp 8x8x8", "three positive integers"),
    ],
)
def test_bad_input_gets_one_line(arguments, message):
    with pytest.raises(SystemExit, match=f"^{arguments.split()[0]}: .*{message}"):
        main(arguments.split())


@pytest.mark.parametrize(
    "arguments",
    [f"bench --seed {2**64}", f"bench --count {10**20}", "bench --count 0", "flags --arch -80"],
)
def test_a_number_out_of_range_is_named_with_its_range(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert "must be from" in capsys.readouterr().err


def test_a_split_of_twenty_digits_is_lowered(run):
    (plan,) = run("explain", "64x64x512", "--arch", 90, "--split-k", 10**20, "--json")
    assert 1 < plan["split_k"] <= 512


def test_a_suggestion_never_gives_none_as_a_value(run):
    given = ["tiles", "--arch", 90, "--threadblock", "128x128x64", "--stages", 1]
    assert run(*given, status=1).endswith("stages 2\n")
    assert run(*given, "--dtype", "tf32", "--a", "col", status=1).endswith("stages unset\n")


@pytest.mark.parametrize(
    "text",
    [
        "batch,shape\n8,8x64x32x16",
        "batch,shape\n8,64x32x16",
        "shape,m,n,k\n8x64x32x16,64,32,16",
        "shape,m\n8x64x32x16,64.0",
        "shape,batch,m,n,k\nwide,8,64,32,16",
    ],
)
def test_columns_that_agree_with_the_shape(text):
    assert [case.shape for case in read_table(text.encode(), "shapes.csv", {})] == ["8x64x32x16"]


def test_a_reader_that_stops_early_causes_no_error():
    command = [sys.executable, "-m", "cutlass_ops", "kernels"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.upper().encode(),
        CLEAN.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode(),
        CLEAN.replace("\n", "\r").encode(),
        f"Gr\xf6\xdfen, alle;;\n\n{CLEAN}\n,,,,\n# the end\n".encode(),
        b'B , K ,Data type,N,M,note\n"column", 6.0,float16,123,64,a\n,"3,072",,768,16 384,\n',
        b"Shape;dtype;b\n64x123x6;half;c\n16384 X 768 X 3072;torch.bfloat16;Row-major",
        b"M;N;K;dtype;b\n6.4E+01;1,23e2;6.00E+00;fp16;col\n1.6384E+04;768;3072;bf16;row\n",
        b"layer,m,n,k,dtype,b\ntotal,64,123,6,fp16,col\nup,16384,768,3072\nTotal,16448,891,3078\n",
    ],
)
def test_a_table_as_people_save_it(saved):
    assert read_table(saved, "saved.csv", {}) == read_table(CLEAN.encode(), "clean.csv", {})


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_table_in_another_encoding_is_refused_with_the_cause(encoding):
    with pytest.raises(ValueError, match=r"saved.csv is not UTF-8 text.*Save it as UTF-8"):
        read_table(f"Gr\xf6\xdfen\n{CLEAN}".encode(encoding), "saved.csv", {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("title\n\nm,n,k\n1,2,3\n\n4,five,6\n", "line 6: N must be a whole number.*'five'"),
        ("m,n,k\n1,2\n", "line 2: K .* is missing"),
        ("m,n,k\n1,2,3,4\n", "line 2: it has 4 cells"),
        ("m,n,k\n1,2,3.5\n", "line 2: K must be a whole number"),
        ("m,n,k,dtype,out\n1,2,3,fp64,fp32\n", "line 2: fp64 operands cannot give"),
        ("m,n,k,M\n1,2,3,4\n", "line 1: the column m is there twice"),
        ('m,n,k\n"1,2,3\n4,5,6\n', "line 2: M must be"),
        ("m,n,k\n#REF!,2,3\n", "line 2: M must be"),
        ("m,n,k\n64.000,2,3\n", "line 2: .*fraction or thousands"),
        ("m,n,k\n1.68E+07,2,3\n", "line 2: M .*may be rounded"),
        ("m,n,k\n6.45E+01,2,3\n", "line 2: M must be a whole number"),
        ("batch,shape\n16,8x64x64x64\n", "line 2: .*batch and shape conflict.*16.*8x64x64x64"),
        ("shape,m,n,k\n8x8x8,8,9,8\n", "line 2: the columns N and shape conflict"),
        ("k,shape\n9,8x8x8\n", "line 2: the columns K and shape conflict"),
        ("1,2,3\n", "has no header row"),
        ("m,n,k\n", "has a header and no shapes"),
    ],
)
def test_a_bad_row_is_named_by_its_line(text, message):
    with pytest.raises(ValueError, match=f"shapes.csv.*{message}"):
        read_table(text.encode(), "shapes.csv", {})
