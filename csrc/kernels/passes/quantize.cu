// cutlass_ops/_ops/quantize.py has the same steps in ATen, and the two must give the same bits.
#include <cuda_fp8.h>

#include <algorithm>
#include <cfloat>

#include "kernels/common/activation.cuh"
#include "kernels/common/lanes.cuh"
#include "kernels/common/output.cuh"
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/passes/quantize.h"

namespace cutlass_ops {
namespace {

constexpr int kRun = 8, kSide = kScaleBlock, kRuns = kSide / kRun, kThreads = kRuns * kRuns;
constexpr int kMostRowThreads = 512;
constexpr int kAtOnce = 4;  // the runs that a thread of the kernels for rows has in flight
constexpr int kLongestShortRow = 32 * kAtOnce * kRun;
// Under its square's scale, a strip so much smaller would start to lose bits.
constexpr float kMostSharedRange = 1024;
using Floats = Vector<float, kRun>;

// These order as the magnitudes do, with NaN as the largest.
__device__ uint32_t magnitude_bits(float value) { return __float_as_uint(value) & 0x7fffffff; }

__device__ uint32_t largest_in_warp(uint32_t own) {
  return across_lanes<32>(own, [](uint32_t x, uint32_t y) { return max(x, y); });
}

__device__ float scale_for(uint32_t largest, DType dtype) {
  const float most = dtype == DType::e4m3 ? 448 : dtype == DType::e5m2 ? 57344 : 127;
  const float scale = __fdiv_rn(__uint_as_float(largest), most);
  return scale < FLT_MIN ? FLT_MIN : scale;
}

template <__nv_fp8_interpretation_t kFormat>
__device__ __forceinline__ uint2 as_fp8(const Floats& floats) {
  const auto pair = [&](int i) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({floats.values[i], floats.values[i + 1]}, __NV_SATFINITE,
                                    kFormat);
  };
  return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

// Older GPUs convert in software, which is too long to inline.
#if __CUDA_ARCH__ >= 890
__forceinline__
#else
__noinline__
#endif
    __device__ uint2 narrowed(Floats floats, float inverse, DType dtype) {
#pragma unroll
  for (float& value : floats.values) value *= inverse;
  if (dtype == DType::e4m3) return as_fp8<__NV_E4M3>(floats);
  if (dtype == DType::e5m2) return as_fp8<__NV_E5M2>(floats);
  uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    words[i / 4] |= (min(max(__float2int_rn(floats.values[i]), -127), 127) & 0xff) << i % 4 * 8;
  }
  return {words[0], words[1]};
}

// Values as words, or the compiler gives each 16-bit one a register of its own.
template <class T>
struct Run {
  static constexpr int kWords = kRun * sizeof(T) / 4;
  Vector<uint32_t, kWords> words;

  __device__ __forceinline__ static Run of(const Floats& floats) {
    Run run;
    if constexpr (sizeof(T) == 4) {
      memcpy(&run, &floats, sizeof(run));
    } else {
#pragma unroll
      for (int i = 0; i < kRun / 2; ++i)
        run.words.values[i] = pack<T>(floats.values[2 * i], floats.values[2 * i + 1]);
    }
    return run;
  }

  __device__ __forceinline__ Floats floats() const {
    Vector<T, kRun> values;
    memcpy(&values, &words, sizeof(words));
    return convert<float>(values);
  }
};

// As `magnitude_bits`, for the one or two values of a word at once.
template <class T>
__device__ __forceinline__ uint32_t larger_magnitudes(uint32_t largest, uint32_t word) {
  return sizeof(T) == 2 ? __vmaxu2(largest, word & 0x7fff7fff) : max(largest, word & 0x7fffffff);
}

template <class T>
__device__ __forceinline__ Run<T> run_at(const void* data, int64_t offset) {
  return *reinterpret_cast<const Run<T>*>(static_cast<const T*>(data) + offset);
}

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

// A block reads its row twice, the second time from a cache.
template <class T>
__global__ void __launch_bounds__(kMostRowThreads)
    quantize_rows(const __grid_constant__ QuantizeJob job) {
  __shared__ uint32_t of_warps[kMostRowThreads / 32];
  const int64_t start = blockIdx.x * job.cols, apart = blockDim.x * kRun;
  const auto for_each_run = [&](auto visit) {
    for (int64_t first = threadIdx.x * kRun; first < job.cols; first += kAtOnce * apart) {
      Run<T> runs[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * apart < job.cols)
          runs[i] = run_at<T>(job.sources[0].data, start + first + i * apart);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) visit(first + i * apart, runs[i].floats());
    }
  };
  wait_for_earlier_kernels();
  launch_dependents();

  uint32_t largest = 0;
  for_each_run([&](int64_t, const Floats& floats) {
#pragma unroll
    for (const float value : floats.values) largest = max(largest, magnitude_bits(value));
  });
  const int lane = threadIdx.x % 32;
  if (largest = largest_in_warp(largest); lane == 0) of_warps[threadIdx.x / 32] = largest;
  __syncthreads();
  largest = largest_in_warp(lane < blockDim.x / 32 ? of_warps[lane] : 0);
  const float scale = scale_for(largest, job.dtype), inverse = __frcp_rn(scale);
  const Quantized& result = job.results[0][0];
  if (threadIdx.x == 0) result.scales[blockIdx.x] = scale;
  for_each_run([&](int64_t col, const Floats& floats) {
    if (col >= job.cols) return;
    *reinterpret_cast<uint2*>(static_cast<char*>(result.data) + start + col) =
        narrowed(floats, inverse, job.dtype);
  });
}

// A block for each short row would take longer to start than to run. So blockDim.x lanes share a
// row, and a thread's kAtOnce runs come from as many rows as it takes to fill them.
template <class T, int kRunsOfRow>
__global__ void __launch_bounds__(kThreads)
    quantize_short_rows(const __grid_constant__ QuantizeJob job) {
  constexpr int kRows = kAtOnce / kRunsOfRow;
  const auto row_of = [&](int r) {
    return (int64_t(blockIdx.x) * kRows + r) * blockDim.y + threadIdx.y;
  };
  const auto for_each_run = [&](int r, auto visit) {
#pragma unroll
    for (int i = 0; i < kRunsOfRow; ++i) {
      const int col = (i * blockDim.x + threadIdx.x) * kRun;
      if (row_of(r) < job.rows && col < job.cols) visit(i, row_of(r) * job.cols + col);
    }
  };
  wait_for_earlier_kernels();
  launch_dependents();

  Run<T> runs[kRows][kRunsOfRow] = {};
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    for_each_run(
        r, [&](int i, int64_t offset) { runs[r][i] = run_at<T>(job.sources[0].data, offset); });
  }
  const Quantized& result = job.results[0][0];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    uint32_t largest = 0;
#pragma unroll
    for (const Run<T>& run : runs[r]) {
#pragma unroll
      for (const float value : run.floats().values) largest = max(largest, magnitude_bits(value));
    }
    for (int gap = blockDim.x / 2; gap > 0; gap /= 2)
      largest = max(largest, __shfl_xor_sync(~0u, largest, gap));
    const float scale = scale_for(largest, job.dtype), inverse = __frcp_rn(scale);
    if (threadIdx.x == 0 && row_of(r) < job.rows) result.scales[row_of(r)] = scale;
    for_each_run(r, [&](int i, int64_t offset) {
      *reinterpret_cast<uint2*>(static_cast<char*>(result.data) + offset) =
          narrowed(runs[r][i].floats(), inverse, job.dtype);
    });
  }
}

template <int kRunsOfRow>
cudaError_t launch_short_rows(const QuantizeJob& job, int device, cudaStream_t stream) {
  static DeviceFunction by_dtype[] = {quantize_short_rows<f16, kRunsOfRow>,
                                      quantize_short_rows<bf16, kRunsOfRow>,
                                      quantize_short_rows<f32, kRunsOfRow>};
  unsigned lanes = 1;
  while (lanes * kRunsOfRow * kRun < job.cols) lanes *= 2;
  const dim3 threads(lanes, kThreads / lanes);
  const unsigned blocks = ceil_div(job.rows, kAtOnce / kRunsOfRow * threads.y);
  return by_dtype[int(job.sources[0].dtype)].launch({blocks, threads}, &job, device, stream);
}

}  // namespace

cudaError_t quantize(const QuantizeJob& job, int device, cudaStream_t stream) {
  static DeviceFunction of_rows[] = {quantize_rows<f16>, quantize_rows<bf16>, quantize_rows<f32>};
  static DeviceFunction plain[] = {quantize_squares<f16, 1>, quantize_squares<bf16, 1>,
                                   quantize_squares<f32, 1>};
  static DeviceFunction weighted[] = {quantize_squares<f16, 1, true>,
                                      quantize_squares<bf16, 1, true>,
                                      quantize_squares<f32, 1, true>};
  static DeviceFunction gated[][2] = {{quantize_squares<f16, 2>, quantize_squares<bf16, 2>},
                                      {quantize_squares<f16, 3>, quantize_squares<bf16, 3>}};
  const int dtype = int(job.sources[0].dtype), backward = job.sources[2].data != nullptr;
  if (job.in_rows && job.cols <= kLongestShortRow) {
    // Four lanes write a whole sector.
    return (job.cols < 4 * 2 * kRun         ? launch_short_rows<1>
            : job.cols < 4 * kAtOnce * kRun ? launch_short_rows<2>
                                            : launch_short_rows<kAtOnce>)(job, device, stream);
  }
  if (job.in_rows) {
    const unsigned threads =
        std::min<int64_t>(round_up(ceil_div(job.cols, 4 * kRun), 32), kMostRowThreads);
    return of_rows[dtype].launch({unsigned(job.rows), threads}, &job, device, stream);
  }
  const unsigned blocks = ceil_div(job.rows, kSide) * ceil_div(job.cols, kSide);
  const bool is_weighted = job.picks || job.factors || job.gain.data;
  return (job.sources[1].data ? gated[backward]
          : is_weighted       ? weighted
                              : plain)[dtype]
      .launch({blocks, kThreads}, &job, device, stream);
}

}  // namespace cutlass_ops
