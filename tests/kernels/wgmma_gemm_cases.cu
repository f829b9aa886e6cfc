// Runs WgmmaGemm on small integers, with ragged edges and several tiles for each block.
#include <cstdio>
#include <cstdlib>
#include <cutlass_ops/wgmma_gemm.cuh>
#include <vector>

using cutlass_ops::Order;
using cutlass_ops::WgmmaGemm;

template <class Gemm, int kM, int kN>
__global__ void __launch_bounds__(Gemm::kThreads)
    accumulate(const __grid_constant__ typename Gemm::A a,
               const __grid_constant__ typename Gemm::B b, float* d, int m, int n, int ldd) {
  extern __shared__ __align__(16) char shared[];
  Gemm gemm(shared + 16);
  for (int top = blockIdx.x * kM; top < m; top += gridDim.x * kM) {
    for (int left = 0; left < n; left += kN) {
      gemm.run(a, b, top, left,
               [&](int row, int col, float sum) { d[row * ldd + col] += sum + 1; });
    }
  }
}

// Small integers, with NaN between the stored rows.
template <class T>
struct Matrix {
  Matrix(int rows, int cols, Order order)
      : by_row(order == Order::row),
        ld(((by_row ? cols : rows) + 15) / 8 * 8),
        host((by_row ? rows : cols) * ld, T(NAN)) {
    for (int i = 0; i < rows * cols; ++i) at(i / cols, i % cols) = T(std::rand() % 5 - 2.0f);
    cudaMalloc(&device, host.size() * sizeof(T));
    cudaMemcpy(device, host.data(), host.size() * sizeof(T), cudaMemcpyDefault);
  }
  ~Matrix() { cudaFree(device); }
  T& at(int row, int col) { return host[by_row ? row * ld + col : col * ld + row]; }

  bool by_row;
  int ld;
  std::vector<T> host;
  T* device;
};

template <class T, int kM, int kN, Order kA, Order kB, int... kStages>
int mistakes(int m, int n, int k) {
  using Gemm = WgmmaGemm<T, kM, kN, kA, kB, kStages...>;
  Matrix<T> a(m, k, kA), b(k, n, kB);
  typename Gemm::A from_a;
  typename Gemm::B from_b;
  int wrong = 0;
  for (const cudaError_t status :
       {Gemm::describe(from_a, a.device + 1, m, k, a.ld),
        Gemm::describe(from_a, a.device, m, k, a.ld + 1),
        Gemm::describe(from_a, a.device, m, 0, a.ld), Gemm::describe(from_b, b.device, k, n, 0)}) {
    wrong += status != cudaErrorInvalidValue;
  }
  wrong += Gemm::describe(from_a, a.device, m, k, a.ld) != cudaSuccess;
  wrong += Gemm::describe(from_b, b.device, k, n, b.ld) != cudaSuccess;

  // With room around the result, which must stay zero.
  const int ldd = n + kN;
  std::vector<float> d((m + kM) * ldd);
  float* result;
  cudaMalloc(&result, d.size() * sizeof(float));
  cudaMemset(result, 0, d.size() * sizeof(float));
  const auto kernel = accumulate<Gemm, kM, kN>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                       Gemm::kSharedBytes + 16);
  kernel<<<2, Gemm::kThreads, Gemm::kSharedBytes + 16>>>(from_a, from_b, result, m, n, ldd);
  cudaMemcpy(d.data(), result, d.size() * sizeof(float), cudaMemcpyDefault);
  cudaFree(result);
  if (const cudaError_t status = cudaGetLastError()) std::puts(cudaGetErrorString(status));
  for (int row = 0; row < m + kM; ++row) {
    for (int col = 0; col < ldd; ++col) {
      float sum = row < m && col < n;
      for (int i = 0; row < m && col < n && i < k; ++i)
        sum += float(a.at(row, i)) * float(b.at(i, col));
      wrong += d[row * ldd + col] != sum;
    }
  }
  std::printf("%dx%dx%d in tiles of %dx%d: %d wrong\n", m, n, k, kM, kN, wrong);
  return wrong;
}

int main() {
  // As when the driver is older than the function.
  if (cutlass_ops::detail::driver_function("cuInit", 99990) || cudaPeekAtLastError()) return 2;
  return mistakes<__half, 128, 256, Order::row, Order::col>(391, 523, 333) +
             mistakes<__nv_bfloat16, 128, 192, Order::col, Order::row, 5>(300, 201, 77) +
             mistakes<__half, 64, 64, Order::col, Order::col, 2>(200, 131, 450) +
             mistakes<__nv_bfloat16, 64, 128, Order::row, Order::row>(1, 3, 1) >
         0;
}
