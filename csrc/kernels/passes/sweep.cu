// One read of a large matrix gives its projection onto a rank, or a factor's gradient, or both.
//
// A block takes 512 columns, 16 of the rank, and a range of rows in steps of 16. Each warp has 64
// of the columns. So it keeps its part of the gradient in registers, while the warps' parts of the
// projection meet in shared memory.
#include <algorithm>

#include "cutlass_ops/detail/async_copy.cuh"
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/passes/fragments.cuh"

namespace cutlass_ops {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps, kBlocksPerSm = 2;
constexpr int kStepRows = 16, kStages = 4, kRuns = kSweptColumns / 8;

struct Shared {
  struct Stage {
    Words x[kStepRows][kRuns + 4];  // padded, so that two rows fill all the banks
    Words thin[kStepRows][kRankStep / 8 + 1];
  };

  Stage stages[kStages];
  float2 projections[2][kWarps][4][32];
};

struct Params {
  Sweep job;
  int ends[kMaxSegments];  // of each part's blocks, among those of one range of rows
};

__host__ __device__ int slabs_of(const SweepPart& part) { return ceil_div(part.rank, kRankStep); }

int blocks_across(const SweepPart& part) {
  return ceil_div(part.cols, kSweptColumns) * slabs_of(part);
}

// Rows g and g + 8 of the factor, for both halves of a warp's columns.
template <class T>
__device__ __forceinline__ void load_factor(const SweepPart& part, int rank, int col,
                                            Words (&runs)[2][2]) {
  with_pointer(part.factor, [&](const auto* data) __attribute__((always_inline)) {
    float values[4][8];
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int row = rank + i / 8 % 2 * 8, own = col + i / 16 * 32 + i % 8;
      const bool is_inside = row < part.rank && own < part.cols;
      const float value = data[is_inside ? offset_of(part.factor, 0, row, own) : 0];
      values[i / 8][i % 8] = is_inside ? value : 0;
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      runs[i / 8][i / 4 % 2].values[i % 4] =
          pack<T>(values[i / 4][i % 4 * 2], values[i / 4][i % 4 * 2 + 1]);
    }
  });
}

template <class T, bool kProjects, bool kHasGradient>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    sweep_adapters(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(16) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int across = p.ends[kMaxSegments - 1], row_block = blockIdx.x / across;
  int index = blockIdx.x % across;
  const int which = (index >= p.ends[0]) + (index >= p.ends[1]);
  const SweepPart& part = p.job.parts[which];
  index -= which ? p.ends[which - 1] : 0;
  const int slabs = slabs_of(part), padded_rank = slabs * kRankStep;
  const int col_block = index / slabs, first_rank = index % slabs * kRankStep;
  const int first_row = row_block * p.job.rows_of_block;
  const int rows = min(p.job.rows_of_block, p.job.rows - first_row),
            steps = ceil_div(rows, kStepRows);
  const int thread = threadIdx.x, warp = thread / 32, lane = thread % 32;
  const int g = lane / 4, q = lane % 4, col = col_block * kSweptColumns + warp * 64 + q * 8;

  const int fetched_col = col_block * kSweptColumns + thread % kRuns * 8;
  const T* const x = address_of<T>(part.x, 0, first_row, min(fetched_col, part.cols - 8));
  const int64_t pitch = part.x.row_stride;
  const int bytes = fetched_col < part.cols ? kVectorBytes : 0;
  const auto fetch = [&](int step) {
    if (step < steps) {
      Shared::Stage& stage = shared.stages[step % kStages];
#pragma unroll
      for (int i = 0; i < kStepRows; i += kThreads / kRuns) {
        const int own = i + thread / kRuns, row = step * kStepRows + own;
        detail::copy_vector(&stage.x[own][thread % kRuns], x + min(row, rows - 1) * pitch,
                            row < rows ? bytes : 0);
      }
      if (kHasGradient && warp == 0) {
        const int row = step * kStepRows + lane / 2;
        const T* const from =
            address_of<T>(part.thin, 0, first_row + min(row, rows - 1), first_rank + lane % 2 * 8);
        detail::copy_vector(&stage.thin[lane / 2][lane % 2], from, row < rows ? kVectorBytes : 0);
      }
    }
    detail::close_copy_group();
  };

  // Each of the first four warps adds up one quarter of all the warps' sums.
  const auto store_projection = [&](int step) {
    const int row = step * kStepRows + g + warp % 2 * 8;
    if (warp >= 4 || row >= rows) return;
    float2 sum{};
#pragma unroll
    for (int other = 0; other < kWarps; ++other) {
      const float2 own = shared.projections[step % 2][other][warp][lane];
      sum.x += own.x, sum.y += own.y;
    }
    const int64_t line = int64_t(col_block) * p.job.rows + first_row + row;
    *reinterpret_cast<float2*>(part.projection + line * padded_rank + first_rank + warp / 2 * 8 +
                               2 * q) = sum;
  };

  wait_for_earlier_kernels();
#pragma unroll
  for (int step = 0; step < kStages - 1; ++step) fetch(step);
  const Mask mask(part.dropout);
  Words factor[2][2];
  if constexpr (kProjects) load_factor<T>(part, first_rank + g, col, factor);
  float gradient[2][4][4] = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    detail::wait_for_copies<kStages - 2>();
    __syncthreads();
    fetch(step + kStages - 1);
    if (kProjects && step > 0) store_projection(step - 1);
    const Shared::Stage& stage = shared.stages[step % kStages];
    Words thin;
#pragma unroll
    for (int i = 0; i < 4 * kHasGradient; ++i)
      thin.values[i] = transposed(stage.thin[g + i / 2 * 8][i % 2].values[q]);
    float projection[2][4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Words upper = stage.x[g][warp * 8 + half * 4 + q];
      Words lower = stage.x[g + 8][warp * 8 + half * 4 + q];
      if (!(kProjects && kHasGradient) && mask.drops()) {
        const uint32_t row = first_row + step * kStepRows + g;
        mask.apply(upper, row, col + half * 32);
        mask.apply(lower, row + 8, col + half * 32);
      }
#pragma unroll
      for (int i = 0; i < 4 * kProjects; ++i) {
        const int w = i / 2 * 2;
        const Words& own = factor[half][i % 2];
        multiply_add<T>(
            projection[i % 2],
            {upper.values[w], lower.values[w], upper.values[w + 1], lower.values[w + 1]},
            own.values[w], own.values[w + 1]);
      }
#pragma unroll
      for (int w = 0; w < 4 * kHasGradient; ++w) {
        multiply_add<T>(gradient[half][w], thin, transposed(upper.values[w]),
                        transposed(lower.values[w]));
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kProjects; ++i) {
      shared.projections[step % 2][warp][i][lane] = {projection[i / 2][i % 2 * 2],
                                                     projection[i / 2][i % 2 * 2 + 1]};
    }
  }
  launch_dependents();
  if constexpr (kProjects) {
    __syncthreads();
    store_projection(steps - 1);
  }

  float* const own = part.gradient + int64_t(row_block) * padded_rank * part.cols;
#pragma unroll
  for (int i = 0; i < 4 * kHasGradient; ++i) {
    const int64_t first_col = col + i / 2 * 32, rank = first_rank + g + i % 2 * 8;
    if (first_col >= part.cols) continue;
    Vector<float, 8> run;
#pragma unroll
    for (int j = 0; j < 8; ++j) run.values[j] = gradient[i / 2][j / 2][i % 2 * 2 + j % 2];
    if constexpr (kProjects) {
#pragma unroll
      for (int j = 0; j < 8; ++j) own[(first_col + j) * padded_rank + rank] = run.values[j];
    } else {
      *reinterpret_cast<Vector<float, 8>*>(own + rank * part.cols + first_col) = run;
    }
  }
#else
  __trap();
#endif
}

template <class T>
DeviceFunction& function_for(const SweepPart& part) {
  static DeviceFunction projects(sweep_adapters<T, true, false>, sizeof(Shared)),
      has_gradient(sweep_adapters<T, false, true>, sizeof(Shared)),
      both(sweep_adapters<T, true, true>, sizeof(Shared));
  return !part.gradient ? projects : part.projection ? both : has_gradient;
}

}  // namespace

void Sweep::divide_rows(int sm_count) {
  int across = 0;
  for (int i = 0; i < count; ++i) across += blocks_across(parts[i]);
  // Many blocks across would leave much of one wave empty.
  const int room = kBlocksPerSm * sm_count, waves = across > room / 4 ? 3 : 1;
  const int down = std::max(1, waves * room / std::max(1, across));
  rows_of_block = round_up(ceil_div(rows, down), kStages * kStepRows);
}

cudaError_t sweep(const Sweep& job, int device, cudaStream_t stream) {
  Params params{job};
  int across = 0;
  for (int i = 0; i < kMaxSegments; ++i) params.ends[i] = across += blocks_across(job.parts[i]);
  const SweepPart& first = job.parts[0];
  auto& function =
      first.x.dtype == DType::f16 ? function_for<f16>(first) : function_for<bf16>(first);
  const Grid grid{dim3(across * ceil_div(job.rows, job.rows_of_block)), kThreads, sizeof(Shared)};
  return function.launch(grid, &params, device, stream);
}

}  // namespace cutlass_ops
