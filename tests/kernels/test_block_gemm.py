"""Programs built with `nvcc $(python -m cutlass_ops flags)` alone, outside the checkout."""

import re
import shutil
import subprocess

import pytest
import torch

from builder import BuildError, toolkit
from cutlass_ops._cli.flags import compiler_flags
from support import ROOT, needs_hopper

PROGRAMS = {
    "examples/cuda/persistent_network.cu": r"network: right\n.*product: right",
    "examples/cuda/gemm_universal_f64.cu": "^right",
    "tests/kernels/block_gemm_cases.cu": (
        r"(.*: 0 wrong\n){17}(.*: (0 wrong|too large for this GPU)\n){3}"
    ),
    "tests/kernels/wgmma_gemm_cases.cu": r"(.*: 0 wrong\n){4}",
}
# Small integers, whose sums are exact. Three blocks share four ragged tiles.
CHECK_OF_LAYER = """
#include <vector>

int main() {
  const int m = 200, n = 300, k = 72, inputs = (m + n) * k;
  std::vector<half> host(inputs + m * n);
  for (int i = 0; i < inputs + m * n; ++i) host[i] = __float2half(i % 7 - 3.f);
  const size_t bytes = host.size() * sizeof(half);
  half* x;
  if (cudaMalloc(&x, bytes) || cudaMemcpy(x, host.data(), bytes, cudaMemcpyHostToDevice)) return 1;
  if (layer(x, x + m * k, x + inputs, m, n, k, 3)) return 2;
  if (cudaMemcpy(host.data(), x, bytes, cudaMemcpyDeviceToHost)) return 3;
  for (int i = 0; i < m * n; ++i) {
    float sum = 0;
    for (int j = 0; j < k; ++j)
      sum += __half2float(host[i / n * k + j]) * __half2float(host[(m + i % n) * k + j]);
    if (__half2float(host[inputs + i]) != (sum > 0 ? sum : 0)) return 4;
  }
}
"""


@pytest.fixture
def compile_program(tmp_path):
    try:
        nvcc = toolkit.find(torch.version.cuda or "13").nvcc
    except BuildError:
        pytest.skip("needs nvcc")
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0)

    def compile_program(source, arch=10 * major + minor):
        command = [nvcc, *compiler_flags([arch]), shutil.copy(source, tmp_path / "program.cu")]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return compile_program


@pytest.mark.parametrize("source", PROGRAMS)
def test_it_compiles_without_a_word_and_is_right_on_a_gpu(compile_program, tmp_path, source):
    done = compile_program(ROOT / source)
    assert (done.returncode, done.stderr) == (0, "")
    if torch.cuda.is_available():
        if "wgmma" in source:
            needs_hopper()
        ran = subprocess.run([tmp_path / "a.out"], capture_output=True, text=True)
        assert ran.returncode == 0 and re.search(PROGRAMS[source], ran.stdout), ran.stdout
        if "network" in source and torch.cuda.get_device_capability() == (9, 0):
            assert "WgmmaGemm, 4096^3 product: right" in ran.stdout


@pytest.mark.parametrize(
    ("arguments", "arch", "words"),
    [
        ("__half, 100, 64, 64", 90, "multiples of 16"),
        ("float, 256, 256, 8", 90, "does not divide among the threads"),
        ("int, 64, 64, 64", 90, "T must be __half"),
        ("double, 64, 64, 64, Order::row, Order::row, 100", 90, "multiple of 32, up to 1024"),
        ("__half, 64, 64, 64, Order::row, Order::row, 128, 8", 90, "32 bytes deep"),
        ("__nv_bfloat16, 64, 64, 64", 75, "__nv_bfloat16 sm_80"),
    ],
)
def test_an_illegal_shape_gets_one_message(compile_program, tmp_path, arguments, arch, words):
    (tmp_path / "illegal.cu").write_text(f"""
        #include <cutlass_ops/block_gemm.cuh>
        using namespace cutlass_ops;
        __global__ void kernel({arguments.split(",")[0]}* x, float* d) {{
          __shared__ __align__(16) char shared[BlockGemm<{arguments}>::kSharedBytes];
          BlockGemm<{arguments}>::run(x, 64, x, 64, d, 64, shared);
        }}
    """)
    errors = re.findall(r"error: .*", compile_program(tmp_path / "illegal.cu", arch).stderr)
    assert len(errors) == 1 and words in errors[0]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("float, 128, 128", "T must be __half"),
        ("__half, 96, 128", "M must be 64 or 128"),
        ("__half, 128, 256, Order::row, Order::row, 5", "no more than shared memory holds"),
    ],
)
def test_an_illegal_wgmma_shape_gets_one_message(compile_program, tmp_path, arguments, words):
    (tmp_path / "illegal.cu").write_text(f"""
        #include <cutlass_ops/wgmma_gemm.cuh>
        using namespace cutlass_ops;
        int main() {{ return WgmmaGemm<{arguments}>::kThreads; }}
    """)
    errors = re.findall(r"error: .*", compile_program(tmp_path / "illegal.cu", 90).stderr)
    assert len(errors) == 1 and words in errors[0]


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("page", ["block_gemm.md", "guides/own_kernel.md"])
def test_the_code_of_the_manual(compile_program, tmp_path, page, arch):
    (code,) = re.findall(r"```cpp\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    has_layer = page.startswith("guides")
    (tmp_path / "manual.cu").write_text(code + (CHECK_OF_LAYER if has_layer else "int main() {}\n"))
    done = compile_program(tmp_path / "manual.cu", arch)
    assert (done.returncode, done.stderr) == (0, "")
    if has_layer and arch == 90 and torch.cuda.is_available():
        needs_hopper()
        assert subprocess.run([tmp_path / "a.out"]).returncode == 0
