// One block on each SM runs a two-layer network without leaving the device, and then a large
// product the same way: with WgmmaGemm on Hopper, and with BlockGemm on any GPU.
//
//   nvcc $(python -m cutlass_ops flags) persistent_network.cu && ./a.out
#include <cooperative_groups.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cutlass_ops/block_gemm.cuh>
#include <cutlass_ops/wgmma_gemm.cuh>
#include <vector>

using cutlass_ops::Order;

constexpr int kRows = 4096, kInputs = 200, kHidden = 1024, kOutputs = 256, kSide = 4096;
constexpr int kTileM = 128, kTileN = 256;

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::fprintf(stderr, "%s\n", cudaGetErrorString(status));
  std::exit(1);
}

struct Matrix {
  Matrix(int rows, int cols) : rows(rows), cols(cols), host(rows * cols) {
    for (half& value : host) value = float(std::rand()) / RAND_MAX - 0.5f;
    check(cudaMalloc(&device, host.size() * sizeof(half)));
    check(cudaMemcpy(device, host.data(), host.size() * sizeof(half), cudaMemcpyDefault));
  }
  void fetch() {
    check(cudaMemcpy(host.data(), device, host.size() * sizeof(half), cudaMemcpyDefault));
  }
  float at(int row, int col) const { return host[row * cols + col]; }

  int rows, cols;
  std::vector<half> host;
  half* device;
};

// Each engine calls finish(row, col, sum) for one tile of x @ w.T, where both have kIn columns.
struct ByWgmma {
  using Gemm = cutlass_ops::WgmmaGemm<half, kTileM, kTileN, Order::row, Order::col>;
  static constexpr auto kName = "WgmmaGemm";
  static constexpr int kThreads = Gemm::kThreads, kSharedBytes = Gemm::kSharedBytes;

  struct Operands {
    Operands(const Matrix& from, const Matrix& by) {
      check(Gemm::describe(x, from.device, from.rows, from.cols, from.cols));
      check(Gemm::describe(w, by.device, by.cols, by.rows, by.cols));
    }
    Gemm::A x;
    Gemm::B w;
  };

  __device__ explicit ByWgmma(void* shared) : gemm(shared) {}

  template <int kIn, class Finish>
  __device__ void tile(const Operands& operands, int top, int left, Finish finish) {
    gemm.run(operands.x, operands.w, top, left, finish);
  }

  Gemm gemm;
};

struct ByMmaSync {
  template <int kIn>
  using Gemm = cutlass_ops::BlockGemm<half, kTileM, kTileN, kIn, Order::row, Order::col>;
  static constexpr auto kName = "BlockGemm";
  static constexpr int kThreads = 256, kSharedBytes = Gemm<kSide>::kSharedBytes;

  struct Operands {
    Operands(const Matrix& from, const Matrix& by) : x(from.device), w(by.device) {}
    const half *x, *w;
  };

  template <int kIn, class Finish>
  __device__ void tile(const Operands& operands, int top, int left, Finish finish) {
    Gemm<kIn>::run(operands.x + top * kIn, kIn, operands.w + left * kIn, kIn, shared,
                   [&](int row, int col, float sum) { finish(top + row, left + col, sum); });
  }

  void* shared;
};

// y = activate(x @ w.T). Blocks take turns at its tiles.
template <int kIn, int kOut, class Engine, class Activate>
__device__ __forceinline__ void layer(Engine& engine, const typename Engine::Operands& operands,
                                      half* y, Activate activate) {
  constexpr int kAcross = kOut / kTileN;
  for (int tile = blockIdx.x; tile < kRows / kTileM * kAcross; tile += gridDim.x) {
    engine.template tile<kIn>(
        operands, tile / kAcross * kTileM, tile % kAcross * kTileN,
        [&](int row, int col, float sum) { y[int64_t(row) * kOut + col] = activate(col, sum); });
  }
}

extern __shared__ __align__(16) char shared[];

template <class Engine>
__global__ void __launch_bounds__(Engine::kThreads)
    network(const __grid_constant__ typename Engine::Operands first,
            const __grid_constant__ typename Engine::Operands second, const half* bias,
            half* hidden, half* y) {
  Engine engine{shared};
  layer<kInputs, kHidden>(engine, first, hidden, [&](int col, float sum) {
    return fmaxf(sum + float(__ldg(bias + col)), 0);
  });
  cooperative_groups::this_grid().sync();
  layer<kHidden, kOutputs>(engine, second, y, [](int, float sum) { return sum; });
}

template <class Engine>
__global__ void __launch_bounds__(Engine::kThreads)
    product(const __grid_constant__ typename Engine::Operands operands, half* d) {
  Engine engine{shared};
  layer<kSide, kSide>(engine, operands, d, [](int, float sum) { return sum; });
}

// A cooperative launch has all blocks resident at once, which a grid-wide barrier needs.
template <class Engine, class Kernel, class... Arguments>
void launch_on_each_sm(Kernel* kernel, Arguments... arguments) {
  int sms;
  void* addresses[] = {&arguments...};
  check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0));
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             Engine::kSharedBytes));
  check(
      cudaLaunchCooperativeKernel(kernel, sms, Engine::kThreads, addresses, Engine::kSharedBytes));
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

template <class Engine>
bool runs_right() {
  using Operands = typename Engine::Operands;
  const auto plain = [](int, double sum) { return sum; };
  Matrix x(kRows, kInputs), w1(kHidden, kInputs), b1(1, kHidden), w2(kOutputs, kHidden);
  Matrix hidden(kRows, kHidden), y(kRows, kOutputs);
  launch_on_each_sm<Engine>(network<Engine>, Operands(x, w1), Operands(hidden, w2), b1.device,
                            hidden.device, y.device);
  const auto relu = [&](int col, double sum) { return std::fmax(sum + b1.at(0, col), 0); };
  const bool network_agrees = agrees(x, w1, hidden, relu) && agrees(hidden, w2, y, plain);
  std::printf("%s, two-layer network: %s\n", Engine::kName, network_agrees ? "right" : "WRONG");

  // Long enough for the clock to settle at the power limit.
  constexpr int kWarmUps = 2000, kRepeats = 700;
  Matrix a(kSide, kSide), b(kSide, kSide), d(kSide, kSide);
  const Operands operands(a, b);
  cudaEvent_t begin, end;
  check(cudaEventCreate(&begin));
  check(cudaEventCreate(&end));
  for (int repeat = -kWarmUps; repeat < kRepeats; ++repeat) {
    if (repeat == 0) check(cudaEventRecord(begin));
    launch_on_each_sm<Engine>(product<Engine>, operands, d.device);
  }
  check(cudaEventRecord(end));
  const bool product_agrees = agrees(a, b, d, plain);
  float milliseconds;
  check(cudaEventElapsedTime(&milliseconds, begin, end));
  std::printf("%s, %d^3 product: %s, %.0f us\n", Engine::kName, kSide,
              product_agrees ? "right" : "WRONG", 1000 * milliseconds / kRepeats);
  return network_agrees && product_agrees;
}

int main() {
  int major;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
  return (major != 9 || runs_right<ByWgmma>()) && runs_right<ByMmaSync>() ? 0 : 1;
}
