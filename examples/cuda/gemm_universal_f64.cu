// A CUTLASS 3.x GemmUniversal in float64, on your own pointers and stream. No CollectiveBuilder
// serves float64, so this names the main loop's parts itself.
//
//   nvcc $(python -m cutlass_ops flags) gemm_universal_f64.cu && ./a.out
#include <cstdio>

// clang-format off
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_epilogue.hpp>
#include <cutlass/gemm/collective/collective_mma.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
// clang-format on

using namespace cute;

using ByColumn = Stride<_1, int64_t, int64_t>;  // of (M or N, K, batch), and of (M, N, batch)
using Element = Copy_Atom<UniversalCopy<double>, double>;
using Load = decltype(make_tiled_copy(Element{}, Layout<Shape<_64, _4>>{}));
using Shared = Layout<Shape<_64, _8>>;
using Mainloop = cutlass::gemm::collective::CollectiveMma<
    cutlass::gemm::MainloopSm70TwoStage, Shape<_64, _64, _8>, double, ByColumn, double, ByColumn,
    TiledMMA<MMA_Atom<UniversalFMA<double>>, Layout<Shape<_16, _16, _1>>>, Load, Shared, Element,
    identity, Load, Shared, Element, identity>;
using Epilogue = cutlass::epilogue::collective::DefaultEpilogue<
    double, ByColumn, ByColumn, cutlass::epilogue::thread::LinearCombination<double, 1>,
    cutlass::gemm::EpilogueDefault>;
using Gemm = cutlass::gemm::device::GemmUniversalAdapter<
    cutlass::gemm::kernel::GemmUniversal<Shape<int, int, int>, Mainloop, Epilogue>>;

// c = alpha * a @ b + beta * c, where a and c are column-major and b is row-major.
cutlass::Status dgemm(int m, int n, int k, double alpha, const double* a, const double* b,
                      double beta, double* c, cudaStream_t stream) {
  const ByColumn of_m{{}, m, 0}, of_n{{}, n, 0};
  const Gemm::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGemm,
                                  {m, n, k},
                                  {a, of_m, b, of_n},
                                  {{alpha, beta}, c, of_m, c, of_m}};
  return Gemm().run(arguments, nullptr, stream);
}

int main() {
  constexpr int m = 100, n = 70, k = 33;
  static double host[m * k + k * n + m * n], result[m * n];
  for (double& value : host) value = std::rand() % 7 - 3;
  double* a;
  cudaStream_t stream;
  if (cudaMalloc(&a, sizeof host) || cudaStreamCreate(&stream)) return std::puts("no GPU"), 1;
  double *b = a + m * k, *c = b + k * n;

  cudaMemcpyAsync(a, host, sizeof host, cudaMemcpyDefault, stream);
  bool right = dgemm(m, n, k, 2, a, b, -3, c, stream) == cutlass::Status::kSuccess;
  cudaMemcpyAsync(result, c, sizeof result, cudaMemcpyDefault, stream);
  right &= cudaStreamSynchronize(stream) == cudaSuccess;

  for (int i = 0; i < m * n; ++i) {
    double sum = 0;
    for (int j = 0; j < k; ++j) sum += host[j * m + i % m] * host[m * k + j * n + i / m];
    right &= result[i] == 2 * sum - 3 * host[m * k + k * n + i];
  }
  std::puts(right ? "right" : "WRONG");
  return !right;
}
