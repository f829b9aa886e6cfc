// Runs BlockGemm on small integers, three times in a row from one kernel, against the host.
#include <cstdio>
#include <cstdlib>
#include <cutlass_ops/block_gemm.cuh>
#include <vector>

using cutlass_ops::BlockGemm;
using cutlass_ops::Order;

constexpr int kCalls = 3;

template <class Gemm, class T, class Out>
__global__ void __launch_bounds__(256)
    repeat(const T* a, int lda, const T* b, int ldb, Out* d, int ldd) {
  extern __shared__ __align__(16) char shared[];
  for (int call = 0; call < kCalls; ++call) Gemm::run(a, lda, b, ldb, d, ldd, shared, 2, call > 0);
}

// Rows of small integers, with NaN before and between them.
template <class T>
struct StoredMatrix {
  StoredMatrix(int rows, int length, int offset, int pad)
      : offset(offset), stride((length + 7) / 8 * 8 + pad), host(offset + rows * stride, T(NAN)) {
    for (int i = 0; i < rows * length; ++i) at(i / length, i % length) = T(std::rand() % 3 - 1.0f);
    cudaMalloc(&memory, host.size() * sizeof(T));
    cudaMemcpy(memory, host.data(), host.size() * sizeof(T), cudaMemcpyDefault);
  }
  ~StoredMatrix() { cudaFree(memory); }
  T& at(int row, int col) { return host[offset + row * stride + col]; }

  int offset, stride;
  std::vector<T> host;
  T* memory;
};

template <class T, int kM, int kN, int kK, Order kA, Order kB, int kThreads, int... kStaging>
int mistakes() {
  using Gemm = BlockGemm<T, kM, kN, kK, kA, kB, kThreads, kStaging...>;
  using Sum = typename Gemm::Sum;
  constexpr bool kRowA = kA == Order::row, kRowB = kB == Order::row;
  int room = 0;
  cudaDeviceGetAttribute(&room, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0);
  if (int(Gemm::kSharedBytes) > room) {
    std::printf("%zu bytes, %dx%dx%d: too large for this GPU\n", sizeof(T), kM, kN, kK);
    return 0;
  }
  const auto kernel = repeat<Gemm, T, Sum>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, Gemm::kSharedBytes);
  int wrong = 0;
  for (const int odd : {0, 1}) {
    StoredMatrix<T> a(kRowA ? kM : kK, kRowA ? kK : kM, odd, 8),
        b(kRowB ? kK : kN, kRowB ? kN : kK, 0, odd);
    StoredMatrix<Sum> d(kM, kN, odd, 2 + odd);
    cudaMemset(d.memory, 0xff, d.host.size() * sizeof(Sum));
    kernel<<<1, dim3(32, kThreads / 32), Gemm::kSharedBytes>>>(a.memory + odd, a.stride, b.memory,
                                                               b.stride, d.memory + odd, d.stride);
    cudaMemcpy(d.host.data(), d.memory, d.host.size() * sizeof(Sum), cudaMemcpyDefault);
    if (const cudaError_t status = cudaGetLastError()) std::puts(cudaGetErrorString(status));
    for (int m = 0; m < kM; ++m) {
      wrong += !std::isnan(d.at(m, kN));
      for (int n = 0; n < kN; ++n) {
        Sum sum = 0;
        for (int k = 0; k < kK; ++k) {
          sum += Sum(kRowA ? a.at(m, k) : a.at(k, m)) * Sum(kRowB ? b.at(k, n) : b.at(n, k));
        }
        wrong += d.at(m, n) != 2 * kCalls * sum;
      }
    }
  }
  std::printf("%zu bytes, %dx%dx%d: %d wrong\n", sizeof(T), kM, kN, kK, wrong);
  return wrong;
}

template <class T>
int mistakes_of() {
  return mistakes<T, 16, 16, 1, Order::row, Order::row, 256>() +
         mistakes<T, 48, 80, 77, Order::col, Order::row, 96>() +
         mistakes<T, 128, 64, 200, Order::row, Order::col, 256, 16, 2>() +
         mistakes<T, 32, 144, 50, Order::col, Order::col, 160, 32 / int(sizeof(T)), 4>();
}

int main() {
  return mistakes_of<__half>() + mistakes_of<__nv_bfloat16>() + mistakes_of<float>() +
             mistakes_of<double>() + mistakes<float, 16, 256, 9, Order::row, Order::row, 64>() +
             mistakes<__half, 128, 192, 333, Order::col, Order::row, 256, 64>() +
             mistakes<__half, 128, 256, 520, Order::row, Order::col, 256, 64>() +
             mistakes<__half, 48, 32, 700, Order::row, Order::col, 96, 128, 2>() >
         0;
}
