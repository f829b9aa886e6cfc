// Quantizes a square of 128 x 128 values in each block, as it lies and transposed.
#include "kernels/common/activation.cuh"
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/passes/quantize.h"
#include "kernels/passes/quantized_run.cuh"

namespace cutlass_ops {
namespace {

using namespace quantizing;

constexpr int kSide = kScaleBlock, kRuns = kSide / kRun, kThreads = kRuns * kRuns;
// Under its square's scale, a strip so much smaller would start to lose bits.
constexpr float kMostSharedRange = 1024;

// A thread's 8 x 8 values.
template <class T>
using Patch = Run<T>[kRun];

// Where `rows` rows exist. The gate's gradients are two patches.
template <class T, int kSources, Activation kActivation>
__device__ __forceinline__ void fetch(const QuantizeJob& job, int64_t row, int64_t col, int rows,
                                      Patch<T>* patches) {
#pragma unroll
  for (int r = 0; r < kRun; ++r) {
    const auto source = [&](int index) {
      const View& own = job.sources[index];
      return r < rows ? run_at<T>(own.data, (row + r) * own.row_stride + col) : Run<T>{};
    };
    patches[0][r] = source(0);
    if constexpr (kSources > 1) {
      constexpr bool kBackward = kSources == 3;
      const Floats gate = patches[0][r].floats(), up = source(1).floats();
      const Floats factor = kBackward ? source(2).floats() : up;
      Floats gated, of_gate;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        gated.values[i] = factor.values[i] * activate<kActivation>(gate.values[i]);
        of_gate.values[i] =
            backpropagate<kActivation>(factor.values[i] * up.values[i], gate.values[i]);
      }
      patches[kBackward][r] = Run<T>::of(gated);
      if constexpr (kBackward) patches[0][r] = Run<T>::of(of_gate);
    }
  }
}

// The same for a single source with picks, factors or a gain.
template <class T>
__device__ __forceinline__ void fetch_weighted(const QuantizeJob& job, int64_t row, int64_t col,
                                               int rows, Patch<T>& patch) {
  const View &source = job.sources[0], &gain = job.gain;
  int64_t picks[kRun];
#pragma unroll
  for (int r = 0; r < kRun; ++r)
    picks[r] = r >= rows ? -1 : job.picks ? job.picks[row + r] : row + r;
  float factors[kRun];
#pragma unroll
  for (int r = 0; r < kRun; ++r) {
    patch[r] = picks[r] < 0 ? Run<T>{} : run_at<T>(source.data, picks[r] * source.row_stride + col);
    factors[r] = picks[r] < 0 ? 0 : job.factors ? job.factors[row + r] : 1;
  }
  if (rows <= 0 || !(job.factors || gain.data)) return;
  Floats gains = !gain.data                 ? Floats{}
                 : gain.dtype == DType::f32 ? run_at<f32>(gain.data, col).floats()
                 : gain.dtype == DType::f16 ? run_at<f16>(gain.data, col).floats()
                                            : run_at<bf16>(gain.data, col).floats();
  for (float& own : gains.values) own += gain.data ? job.gain_offset : 1;
#pragma unroll
  for (int r = 0; r < kRun; ++r) {
    if (r >= rows) break;
    Floats floats = patch[r].floats();
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      floats.values[i] = __fmul_rn(floats.values[i] * factors[r], gains.values[i]);
    patch[r] = Run<T>::of(floats);
  }
}

// Of a thread's patch. A warp's 32 x 64 values are whole sectors in each layout.
struct Place {
  uint32_t squares_of_row, square_down, square_across;
  int down, across;
  int64_t row, col;
  int rows;

  __device__ explicit Place(const QuantizeJob& job)
      : squares_of_row(ceil_div(job.cols, kSide)),
        square_down(blockIdx.x / squares_of_row),
        square_across(blockIdx.x % squares_of_row),
        down(threadIdx.x / 64 * 4 + threadIdx.x % 32 / 8),
        across(threadIdx.x / 32 % 2 * 8 + threadIdx.x % 8),
        row(int64_t(square_down) * kSide + down * kRun),
        col(int64_t(square_across) * kSide + across * kRun),
        rows(col < job.cols ? min(job.rows - row, int64_t{kRun}) : 0) {}
};

// By the whole block, in both layouts.
template <class T>
__device__ __forceinline__ void store(const QuantizeJob& job, const Place& place, int result,
                                      const Patch<T>& runs, DType dtype) {
  using Largest = Vector<uint32_t, kRun>;
  alignas(16) __shared__ uint32_t of_runs[2][kRuns][kSide + 4];
  alignas(16) __shared__ float inverses[2][kSide];
  __shared__ uint32_t of_warps[kThreads / 32];
  const auto& [squares_of_row, square_down, square_across, down, across, row, col, rows] = place;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;

  Largest of_rows, of_cols;
  Run<T> in_cols{};
#pragma unroll
  for (int r = 0; r < kRun; ++r) {
    Run<T> in_row{};
#pragma unroll
    for (int i = 0; i < Run<T>::kWords; ++i) {
      const uint32_t word = runs[r].words.values[i];
      in_row.words.values[0] = larger_magnitudes<T>(in_row.words.values[0], word);
      in_cols.words.values[i] = larger_magnitudes<T>(in_cols.words.values[i], word);
    }
    const Floats pair = in_row.floats();
    of_rows.values[r] = max(magnitude_bits(pair.values[0]), magnitude_bits(pair.values[1]));
  }
#pragma unroll
  for (int c = 0; c < kRun; ++c) of_cols.values[c] = magnitude_bits(in_cols.floats().values[c]);
  *reinterpret_cast<Largest*>(&of_runs[0][across][down * kRun]) = of_rows;
  *reinterpret_cast<Largest*>(&of_runs[1][down][across * kRun]) = of_cols;
  __syncthreads();

  // Now a thread for each row, and one for each column.
  const int layout = threadIdx.x / kSide, line = threadIdx.x % kSide;
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kRuns; ++i) largest = max(largest, of_runs[layout][i][line]);
  if (const uint32_t of_warp = largest_in_warp(largest); lane == 0) of_warps[warp] = of_warp;
  __syncthreads();
  const Quantized& own = job.results[result][layout];
  const uint32_t of_square = max(max(of_warps[0], of_warps[1]), max(of_warps[2], of_warps[3]));
  const bool is_apart =
      own.blocks == Blocks::marked && largest > 0 &&
      !(__uint_as_float(largest) * kMostSharedRange >= __uint_as_float(of_square));
  // Only transposed results are marked.
  const bool is_marked =
      job.results[result][1].blocks == Blocks::marked && __syncthreads_or(is_apart) && layout == 1;
  if (own.blocks != Blocks::strips && !is_marked) largest = of_square;
  const int64_t own_row = min(int64_t(square_down) * kSide + line, job.rows - 1);
  float scale = job.given_scales ? job.given_scales[own_row / job.rows_per_given_scale]
                                 : scale_for(largest, dtype);
  scale = copysignf(scale, is_marked && line == 0 ? -1.f : job.given_scales ? scale : 1.f);
  inverses[layout][line] = __frcp_rn(scale);
  const int64_t outer = layout ? square_across : square_down,
                block = layout ? square_down : square_across;
  const int64_t lines = layout ? job.cols : job.rows;
  const bool in_squares = own.blocks == Blocks::squares;
  if (own.scales && (in_squares ? line == 0 : outer * kSide + line < lines)) {
    own.scales[(in_squares ? outer : outer * kSide + line) * own.scale_row_stride +
               block * own.scale_col_stride] = scale;
  }
  __syncthreads();

  if (char* const data = static_cast<char*>(job.results[result][0].data)) {
#pragma unroll
    for (int r = 0; r < kRun; ++r) {
      if (r >= rows) continue;
      *reinterpret_cast<uint2*>(data + (row + r) * job.results[result][0].pitch + col) =
          narrowed(runs[r].floats(), inverses[0][down * kRun + r], dtype);
    }
  }
  const int64_t pitch = job.results[result][1].pitch;
  char* const data = static_cast<char*>(job.results[result][1].data);
  if (!data || row >= round_up(job.rows, QuantizeJob::kStep) || col >= job.cols) return;
#pragma unroll
  for (int c = 0; c < kRun; ++c) {
    Floats column;
#pragma unroll
    for (int r = 0; r < kRun; ++r) column.values[r] = runs[r].floats().values[c];
    *reinterpret_cast<uint2*>(data + (col + c) * pitch + row) =
        narrowed(column, inverses[1][across * kRun + c], dtype);
  }
}

// A block reads a square once, for all results. While one block converts, the others load.
template <class T, int kSources, bool kIsWeighted = false>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 && kSources < 3 ? 3 : 2)
    quantize_squares(const __grid_constant__ QuantizeJob job) {
  constexpr int kResults = kSources == 3 ? 2 : 1;
  // Only `quantize` itself asks for another, and a constant makes for half the code.
  const DType dtype = kSources > 1 || kIsWeighted ? DType::e4m3 : job.dtype;
  const Place place(job);
  wait_for_earlier_kernels();
  launch_dependents();

  Patch<T> patches[kResults];
  const auto fetch_with = [&](auto activation) {
    fetch<T, kSources, activation>(job, place.row, place.col, place.rows, patches);
  };
  if constexpr (kIsWeighted) {
    fetch_weighted<T>(job, place.row, place.col, place.rows, patches[0]);
  } else if constexpr (kSources == 1) {
    fetch_with(std::integral_constant<Activation, Activation::none>{});
  } else {
    ActivationList<Activation::relu, Activation::gelu, Activation::gelu_tanh,
                   Activation::silu>::with(job.activation, fetch_with);
  }
#pragma unroll
  for (int result = 0; result < kResults; ++result)
    store<T>(job, place, result, patches[result], dtype);
}

}  // namespace

cudaError_t quantize(const QuantizeJob& job, int device, cudaStream_t stream) {
  if (job.in_rows) return quantize_by_rows(job, device, stream);
  static DeviceFunction plain[] = {quantize_squares<f16, 1>, quantize_squares<bf16, 1>,
                                   quantize_squares<f32, 1>};
  static DeviceFunction weighted[] = {quantize_squares<f16, 1, true>,
                                      quantize_squares<bf16, 1, true>,
                                      quantize_squares<f32, 1, true>};
  static DeviceFunction gated[][2] = {{quantize_squares<f16, 2>, quantize_squares<bf16, 2>},
                                      {quantize_squares<f16, 3>, quantize_squares<bf16, 3>}};
  const int dtype = int(job.sources[0].dtype), backward = job.sources[2].data != nullptr;
  const unsigned blocks = ceil_div(job.rows, kSide) * ceil_div(job.cols, kSide);
  const bool is_weighted = job.picks || job.factors || job.gain.data;
  return (job.sources[1].data ? gated[backward]
          : is_weighted       ? weighted
                              : plain)[dtype]
      .launch({blocks, kThreads}, &job, device, stream);
}

}  // namespace cutlass_ops
