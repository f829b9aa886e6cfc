// One block on each SM runs a two-layer network without leaving the device, and then a large
// product the same way.
//
//   nvcc $(python -m cutlass_ops flags) persistent_network.cu && ./a.out
#include <cooperative_groups.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cutlass_ops/block_gemm.cuh>
#include <vector>

using cutlass_ops::Order;

// y = x @ w.T, or `finish` of it, where w is kOut x kIn. Blocks take turns at the tiles of y.
template <int kIn, int kOut, int kStageK = 32>
struct Layer {
  static constexpr int kTileM = 128, kTileN = 256;
  using Gemm =
      cutlass_ops::BlockGemm<half, kTileM, kTileN, kIn, Order::row, Order::col, 256, kStageK>;

  template <class... Finish>
  __device__ static void run(const half* x, const half* w, half* y, int rows, Finish... finish) {
    extern __shared__ __align__(16) char shared[];
    constexpr int kAcross = kOut / kTileN;
    for (int tile = blockIdx.x; tile < rows / kTileM * kAcross; tile += gridDim.x) {
      const int top = tile / kAcross * kTileM, left = tile % kAcross * kTileN;
      const half *a = x + top * kIn, *b = w + left * kIn;
      half* const d = y + top * kOut + left;
      if constexpr (sizeof...(finish) == 0) {
        Gemm::run(a, kIn, b, kIn, d, kOut, shared);
      } else {
        Gemm::run(a, kIn, b, kIn, shared, [&](int row, int col, float sum) {
          d[row * kOut + col] = (finish(left + col, sum), ...);
        });
      }
    }
  }
};

constexpr int kRows = 4096, kInputs = 200, kHidden = 1024, kOutputs = 256, kSide = 4096;

__global__ void __launch_bounds__(256)
    network(const half* x, const half* w1, const half* b1, const half* w2, half* hidden, half* y) {
  Layer<kInputs, kHidden>::run(x, w1, hidden, kRows,
                               [&](int col, float sum) { return fmaxf(sum + float(b1[col]), 0); });
  cooperative_groups::this_grid().sync();
  Layer<kHidden, kOutputs>::run(hidden, w2, y, kRows);
}

template <class Product>
__global__ void __launch_bounds__(256) product(const half* a, const half* b, half* d) {
  Product::run(a, b, d, kSide);
}

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::fprintf(stderr, "%s\n", cudaGetErrorString(status));
  std::exit(1);
}

struct Matrix {
  Matrix(int rows, int cols) : cols(cols), host(rows * cols) {
    for (half& value : host) value = float(std::rand()) / RAND_MAX - 0.5f;
    check(cudaMalloc(&device, host.size() * sizeof(half)));
    check(cudaMemcpy(device, host.data(), host.size() * sizeof(half), cudaMemcpyDefault));
  }
  void fetch() {
    check(cudaMemcpy(host.data(), device, host.size() * sizeof(half), cudaMemcpyDefault));
  }
  float at(int row, int col) const { return host[row * cols + col]; }

  int cols;
  std::vector<half> host;
  half* device;
};

// A cooperative launch has all blocks resident at once, which a grid-wide barrier needs.
template <class... Pointers>
void launch_on_each_sm(void (*kernel)(Pointers...), int shared_bytes,
                       std::initializer_list<half*> pointers) {
  int sms;
  std::vector<void*> arguments;
  for (half* const& pointer : pointers) arguments.push_back(const_cast<half**>(&pointer));
  check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0));
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  check(cudaLaunchCooperativeKernel(kernel, sms, 256, arguments.data(), shared_bytes));
}

// Compares a sample of y with finish(x @ w.T) on the host.
template <class Finish>
bool agrees(const Matrix& x, const Matrix& w, Matrix& y, Finish finish) {
  y.fetch();
  for (size_t index = 0; index < y.host.size(); index += 997) {
    const int row = index / y.cols, col = index % y.cols;
    double sum = 0;
    for (int k = 0; k < x.cols; ++k) sum += x.at(row, k) * w.at(col, k);
    const double expected = finish(col, sum);
    if (!(std::abs(y.at(row, col) - expected) <= 1e-3 * (1 + std::abs(expected)))) return false;
  }
  return true;
}

int main() {
  const auto plain = [](int, double sum) { return sum; };
  Matrix x(kRows, kInputs), w1(kHidden, kInputs), b1(1, kHidden), w2(kOutputs, kHidden);
  Matrix hidden(kRows, kHidden), y(kRows, kOutputs);
  launch_on_each_sm(network, Layer<kInputs, kHidden>::Gemm::kSharedBytes,
                    {x.device, w1.device, b1.device, w2.device, hidden.device, y.device});
  const auto relu = [&](int col, double sum) { return std::fmax(sum + b1.at(0, col), 0); };
  const bool network_agrees = agrees(x, w1, hidden, relu) && agrees(hidden, w2, y, plain);
  std::printf("two-layer network: %s\n", network_agrees ? "right" : "WRONG");

  // Deeper stages are faster, on a GPU that has room for them.
  using Shallow = Layer<kSide, kSide>;
  using Deep = Layer<kSide, kSide, 64>;
  int room;
  check(cudaDeviceGetAttribute(&room, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0));
  const bool has_room = room >= Deep::Gemm::kSharedBytes;

  constexpr int kRepeats = 200;
  Matrix a(kSide, kSide), b(kSide, kSide), d(kSide, kSide);
  cudaEvent_t begin, end;
  check(cudaEventCreate(&begin));
  check(cudaEventCreate(&end));
  for (int repeat = -kRepeats; repeat < kRepeats; ++repeat) {
    if (repeat == 0) check(cudaEventRecord(begin));
    launch_on_each_sm(has_room ? product<Deep> : product<Shallow>,
                      has_room ? Deep::Gemm::kSharedBytes : Shallow::Gemm::kSharedBytes,
                      {a.device, b.device, d.device});
  }
  check(cudaEventRecord(end));
  const bool product_agrees = agrees(a, b, d, plain);
  float milliseconds;
  check(cudaEventElapsedTime(&milliseconds, begin, end));
  std::printf("%d^3 product: %s, %.0f us\n", kSide, product_agrees ? "right" : "WRONG",
              1000 * milliseconds / kRepeats);
  return network_agrees && product_agrees ? 0 : 1;
}
