// The passes that write a large matrix through an adapter's mask.
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/passes/fragments.cuh"

namespace cutlass_ops {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
// A warp of `expand_masked` takes so many strips of 16 x 32, one below the other.
constexpr int kStrips = 2, kBlockRows = 16 * kStrips, kBlockCols = 32 * kWarps;

template <class T>
__global__ void __launch_bounds__(kThreads, 2) expand_masked(const __grid_constant__ Expansion p) {
#if __CUDA_ARCH__ >= 800
  const int across = ceil_div(p.cols, kBlockCols), g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
  const int first_row = blockIdx.x / across * kBlockRows + g;
  const int col = blockIdx.x % across * kBlockCols + threadIdx.x / 32 * 32 + q * 8;
  wait_for_earlier_kernels();
  float total[kStrips][4][4] = {};
#pragma unroll 1
  for (const Expansion::Part& part : p.parts) {
    if (part.first == part.end) break;
    const Mask mask(part.dropout);
    float sums[kStrips][4][4] = {};
#pragma unroll 1
    for (int rank = part.first; rank < part.end; rank += kRankStep) {
      // A lane's four values of the rank are neighbours, so that one load brings them.
      Words factor[2], thin[kStrips];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        factor[i] = *reinterpret_cast<const Words*>(
            address_of<T>(p.factors, 0, rank + g / 2 * 4 + g % 2 + 2 * i, min(col, p.cols - 8)));
      }
#pragma unroll
      for (int line = 0; line < 2 * kStrips; ++line) {
        const int row = min(first_row + 8 * line, p.rows - 1);
        const uint2 own =
            *reinterpret_cast<const uint2*>(address_of<T>(p.thin, 0, row, rank + 4 * q));
        thin[line / 2].values[line % 2] = own.x, thin[line / 2].values[line % 2 + 2] = own.y;
      }
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const uint32_t b0 = transposed(factor[0].values[w]), b1 = transposed(factor[1].values[w]);
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip)
          multiply_add<T>(sums[strip][w], thin[strip], b0, b1);
      }
    }
#pragma unroll
    for (int line = 0; line < 2 * kStrips; ++line) {
      const Words kept = mask.of_run(first_row + 8 * line, col);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const int place = line % 2 * 2 + j % 2;
        if (kept.values[j / 2] >> j % 2 * 16 & 1)
          total[line / 2][j / 2][place] += sums[line / 2][j / 2][place];
      }
    }
  }
  launch_dependents();
#pragma unroll
  for (int line = 0; line < 2 * kStrips; ++line) {
    Words run;
#pragma unroll
    for (int w = 0; w < 4; ++w)
      run.values[w] =
          pack<T>(total[line / 2][w][line % 2 * 2], total[line / 2][w][line % 2 * 2 + 1]);
    const int row = first_row + 8 * line;
    if (row < p.rows && col < p.cols)
      *reinterpret_cast<Words*>(address_of<T>(p.d, 0, row, col)) = run;
  }
#else
  __trap();
#endif
}

struct DropParams {
  View x, d;
  int rows, cols;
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
  if (sizeof(Bits) == 2 && p.in_vectors) {
    Words run = *reinterpret_cast<const Words*>(from);
    Mask(p.dropout).apply(run, row, col);
    *reinterpret_cast<Words*>(to) = run;
    return;
  }
  const Draws draws = draw(*p.dropout.seed, p.dropout.mask, row, col);
#pragma unroll
  for (int i = 0; i < kDrawnTogether; ++i) {
    if (col + i < p.cols)
      to[i] = draws.keeps(i, p.dropout.threshold) ? from[i * p.x.col_stride] : 0;
  }
}

}  // namespace

cudaError_t expand(const Expansion& job, int device, cudaStream_t stream) {
  static DeviceFunction of_f16(expand_masked<f16>), of_bf16(expand_masked<bf16>);
  const Grid grid{dim3(ceil_div(job.rows, kBlockRows) * ceil_div(job.cols, kBlockCols)), kThreads};
  return (job.d.dtype == DType::f16 ? of_f16 : of_bf16).launch(grid, &job, device, stream);
}

cudaError_t drop(const View& x, const View& d, int rows, int cols, const Dropout& dropout,
                 int device, cudaStream_t stream) {
  static DeviceFunction narrow(drop_values<uint16_t>), wide(drop_values<uint32_t>);
  const bool in_vectors = cols % kDrawnTogether == 0 && rows_aligned(x, kDrawnTogether) &&
                          rows_aligned(d, kDrawnTogether);
  const DropParams params{x, d, rows, cols, dropout, in_vectors};
  const Grid grid{dim3(ceil_div(rows * ceil_div(cols, kDrawnTogether), kThreads)), kThreads};
  return (size_of(x.dtype) == 2 ? narrow : wide).launch(grid, &params, device, stream);
}

}  // namespace cutlass_ops
