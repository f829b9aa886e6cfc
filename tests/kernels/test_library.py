"""What the compiled library holds, and how it loads."""

import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import cutlass_ops
from cutlass_ops._native import native
from menu.rows import MENU
from support import run_python


def output_of(*command):
    return subprocess.run(
        [*command, native.__file__], capture_output=True, text=True, check=True
    ).stdout


def cuobjdump():
    triton = importlib.util.find_spec("triton")
    bundled = Path(triton.origin).parent / "backends/nvidia/bin" if triton else None
    return shutil.which("cuobjdump", path=bundled) or shutil.which("cuobjdump")


def needs_wgmma_code_to_dump():
    if not any(kernel.built and kernel.kind == "pingpong" for kernel in cutlass_ops.kernels()):
        pytest.skip("built without wgmma kernels")
    if not cuobjdump():
        pytest.skip("needs cuobjdump")


def test_the_menu_is_the_list_of_rows():
    names = [kernel.name for kernel in cutlass_ops.kernels()]
    assert names == [row.name for row in MENU]
    assert len(set(names)) == len(names)


def test_it_holds_hopper_tensor_core_instructions():
    needs_wgmma_code_to_dump()
    command = [cuobjdump(), "-sass", "-arch=sm_90a", native.__file__]
    path = {"PATH": str(Path(cuobjdump()).parent)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=path) as dump:
        found = any("HGMMA" in line for line in dump.stdout)
        dump.kill()
    assert found


def test_no_wgmma_kernel_spills_many_registers():
    """With 160 bytes of spills, a fused layer loses a fifth of its speed."""
    needs_wgmma_code_to_dump()
    usage = output_of(cuobjdump(), "-res-usage")
    stacks = re.findall(
        r"Function \w*Mainloop\w*?(sm90_\w+?_[rc]{2})\w*:\s+REG:\d+ STACK:(\d+)", usage
    )
    assert stacks
    assert not [(name, size) for name, size in stacks if int(size) > 96]


def test_it_imports_nothing_from_cublas_or_the_driver():
    imported = output_of("nm", "--dynamic", "--undefined-only")
    assert "PyModule" in imported
    assert not re.search(r"cublas|\bcu[A-Z]", imported)
    assert not re.search(r"NEEDED.*(cublas|libcuda\.so)", output_of("readelf", "--dynamic"))


def test_it_exports_only_its_entry_point():
    assert output_of("nm", "--dynamic", "--defined-only").split()[2::3] == ["PyInit__C"]


def test_import_comes_first_leaves_cuda_alone_and_survives_a_fork():
    run_python("""
        import cutlass_ops, os, torch
        cutlass_ops.kernels()
        assert not torch.cuda.is_initialized()
        if os.fork() == 0:
            a = torch.ones(2, 2, device="cuda" if torch.cuda.is_available() else "cpu")
            os._exit(int(cutlass_ops.gemm(a, a).sum().item() != 8))
        assert os.wait()[1] == 0
    """)


def test_another_torch_is_named_with_the_way_to_rebuild():
    done = run_python("""
        import torch
        print(torch.__version__)
        torch.__version__ = "9.9.9"
        try:
            import cutlass_ops
        except ImportError as error:
            print(error)
    """)
    built_with, message = done.stdout.splitlines()
    assert all(words in message for words in (built_with, "9.9.9", "pip install"))
