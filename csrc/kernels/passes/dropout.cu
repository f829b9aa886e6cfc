// The passes that write a large matrix through an adapter's mask.
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/passes/fragments.cuh"

namespace cutlass_ops {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
// A warp of `expand_masked` has 32 columns, and goes down them in strips of 16 rows.
constexpr int kBlockRows = 128, kBlockCols = 32 * kWarps;

// A lane's four values of a slab are neighbours, so that one load brings those of `thin`.
template <class T>
struct Slab {
  __device__ __forceinline__ void load_factor(const Expansion& p, int rank, int col) {
    const int g = threadIdx.x % 32 / 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      factor[i] = *reinterpret_cast<const Words*>(
          address_of<T>(p.factors, 0, rank + g / 2 * 4 + g % 2 + 2 * i, min(col, p.cols - 8)));
#pragma unroll
      for (uint32_t& own : factor[i].values) own = transposed(own);
    }
  }

  __device__ __forceinline__ void load_thin(const T* const (&rows)[2], int rank) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint2 own = *reinterpret_cast<const uint2*>(rows[i] + rank);
      thin.values[i] = own.x, thin.values[i + 2] = own.y;
    }
  }

  __device__ __forceinline__ void add_to(float (&sums)[4][4]) const {
#pragma unroll
    for (int w = 0; w < 4; ++w)
      multiply_add<T>(sums[w], thin, factor[0].values[w], factor[1].values[w]);
  }

  Words factor[2], thin;
};

// Each adapter's first slab stays in registers, and its `thin` is loaded a strip ahead.
template <class T, int kParts>
__global__ void __launch_bounds__(kThreads, kParts == 1 ? 3 : 2)
    expand_masked(const __grid_constant__ Expansion p) {
#if __CUDA_ARCH__ >= 800
  using Pair = std::conditional_t<std::is_same_v<T, f16>, __half2, __nv_bfloat162>;
  const int across = (p.cols + kBlockCols - 1) / kBlockCols, g = threadIdx.x % 32 / 4,
            q = threadIdx.x % 4;
  const int first_row = blockIdx.x / across * kBlockRows,
            rows = min(kBlockRows, p.rows - first_row);
  const int col = blockIdx.x % across * kBlockCols + threadIdx.x / 32 * 32 + q * 8;
  const T* const thin = address_of<T>(p.thin, 0, first_row, 4 * q);
  const int pitch = p.thin.row_stride;
  const T* lines[2];
  Slab<T> held[kParts];
  const auto load_strip = [&](int down) {
#pragma unroll
    for (int i = 0; i < 2; ++i) lines[i] = thin + min(down + g + 8 * i, rows - 1) * pitch;
#pragma unroll
    for (int i = 0; i < kParts; ++i) held[i].load_thin(lines, p.parts[i].first);
  };
  wait_for_earlier_kernels();
  launch_dependents();
  load_strip(0);
  const uint64_t seed = *p.seed;
#pragma unroll
  for (int i = 0; i < kParts; ++i) held[i].load_factor(p, p.parts[i].first, col);
  T* to = address_of<T>(p.d, 0, first_row + g, col);
#pragma unroll 1
  for (int down = 0; down < rows; down += 16) {
    float sums[kParts][4][4] = {};
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      held[i].add_to(sums[i]);
#pragma unroll 1
      for (int rank = p.parts[i].first + kRankStep; rank < p.parts[i].end; rank += kRankStep) {
        Slab<T> slab;
        slab.load_thin(lines, rank);
        slab.load_factor(p, rank, col);
        slab.add_to(sums[i]);
      }
    }
    load_strip(down + 16);
#pragma unroll
    for (int line = 0; line < 2; ++line, to += 8 * p.d.row_stride) {
      const int row = down + g + 8 * line;
      Vector<Pair, 4> total;
#pragma unroll
      for (int i = 0; i < kParts; ++i) {
        Words run;
#pragma unroll
        for (int w = 0; w < 4; ++w)
          run.values[w] = pack<T>(sums[i][w][2 * line], sums[i][w][2 * line + 1]);
        Mask(seed, p.parts[i].dropout).apply(run, first_row + row, col);
        const auto pairs = reinterpret_cast<const Vector<Pair, 4>&>(run);
        if (i == 0) total = pairs;
        if (i > 0) total += pairs;
      }
      // nvcc would store the pairs one by one.
      uint4 words;
      memcpy(&words, &total, sizeof(words));
      if (row < rows && col < p.cols) *reinterpret_cast<uint4*>(to) = words;
    }
  }
#else
  __trap();
#endif
}

template <class T>
DeviceFunction& expansion_of(int parts) {
  static DeviceFunction functions[] = {expand_masked<T, 1>, expand_masked<T, 2>,
                                       expand_masked<T, 3>};
  return functions[parts - 1];
}

struct DropParams {
  View x, d;
  int rows, cols;
  const int64_t* seed;
  Dropout dropout;
  bool in_vectors;
};

// It only moves bits, so Bits is any type of the elements' size.
template <class Bits>
__global__ void __launch_bounds__(kThreads) drop_values(const DropParams p) {
  const uint32_t runs = ceil_div(p.cols, kDrawnTogether);
  const uint64_t index = uint64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int64_t row = index / runs, col = index % runs * kDrawnTogether;
  wait_for_earlier_kernels();
  launch_dependents();
  if (row >= p.rows) return;
  const Bits* const from = address_of<Bits>(p.x, 0, row, col);
  Bits* const to = address_of<Bits>(p.d, 0, row, col);
  const Mask mask(*p.seed, p.dropout);
  if (sizeof(Bits) == 2 && p.in_vectors) {
    Words run = *reinterpret_cast<const Words*>(from);
    mask.apply(run, row, col);
    *reinterpret_cast<Words*>(to) = run;
    return;
  }
  const Draws draws = mask.draws(row, col);
#pragma unroll
  for (int i = 0; i < kDrawnTogether; ++i) {
    if (col + i < p.cols)
      to[i] = draws.keeps(i, p.dropout.threshold) ? from[i * p.x.col_stride] : 0;
  }
}

}  // namespace

cudaError_t expand(const Expansion& job, int device, cudaStream_t stream) {
  auto& function = (job.d.dtype == DType::f16 ? expansion_of<f16> : expansion_of<bf16>)(job.count);
  const Grid grid{dim3(ceil_div(job.rows, kBlockRows) * ceil_div(job.cols, kBlockCols)), kThreads};
  return function.launch(grid, &job, device, stream);
}

cudaError_t drop(const View& x, const View& d, int rows, int cols, const int64_t* seed,
                 const Dropout& dropout, int device, cudaStream_t stream) {
  static DeviceFunction narrow(drop_values<uint16_t>), wide(drop_values<uint32_t>);
  const bool in_vectors = cols % kDrawnTogether == 0 && rows_aligned(x, kDrawnTogether) &&
                          rows_aligned(d, kDrawnTogether);
  const DropParams params{x, d, rows, cols, seed, dropout, in_vectors};
  const Grid grid{dim3(ceil_div(rows * ceil_div(cols, kDrawnTogether), kThreads)), kThreads};
  return (size_of(x.dtype) == 2 ? narrow : wide).launch(grid, &params, device, stream);
}

}  // namespace cutlass_ops
