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

__host__ __device__ int slabs_of(const SweepPart& part) {
  return (part.rank + kRankStep - 1) / kRankStep;
}

int blocks_across(const SweepPart& part) {
  return ceil_div(part.cols, kSweptColumns) * slabs_of(part);
}

// Rows g and g + 8 of the factor, for both halves of a warp's columns. Past its edges the last
// values repeat, since x is zero there or the sums are not used.
template <class T, class Stored>
__device__ __forceinline__ void load_factor(const SweepPart& part, int rank, int col,
                                            Words (&runs)[2][2]) {
  const int64_t apart = part.factor.col_stride;
  const bool in_vectors = apart == 1 && part.factor.row_stride % 8 == 0 &&
                          reinterpret_cast<uintptr_t>(part.factor.data) % kVectorBytes == 0;
  const auto start_of = [&](int i) {
    return address_of<Stored>(part.factor, 0, min(rank + i % 2 * 8, part.rank - 1),
                              min(col + i / 2 * 32, part.cols - 8));
  };
  Vector<Stored, 8> values[4];
  if (in_vectors) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      values[i] = *reinterpret_cast<const Vector<Stored, 8>*>(start_of(i));
  } else {
#pragma unroll
    for (int i = 0; i < 32; ++i) values[i / 8].values[i % 8] = start_of(i / 8)[i % 8 * apart];
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const Stored* const pair = values[i / 4].values + i % 4 * 2;
    runs[i / 8][i / 4 % 2].values[i % 4] = pack<T>(pair[0], pair[1]);
  }
}

template <class T, bool kProjects, bool kHasGradient, bool kDrops>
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
            steps = (rows + kStepRows - 1) / kStepRows;
  const int thread = threadIdx.x, warp = thread / 32, lane = thread % 32;
  const int g = lane / 4, q = lane % 4, col = col_block * kSweptColumns + warp * 64 + q * 8;

  // Pointers go from step to step, since few instructions are left for each.
  constexpr int kRowsAtOnce = kThreads / kRuns;
  const int fetched_col = col_block * kSweptColumns + thread % kRuns * 8;
  const T* const origin = static_cast<const T*>(part.x.data);
  const T* x = address_of<T>(part.x, 0, first_row + thread / kRuns, fetched_col);
  const T* thin = address_of<T>(part.thin, 0, first_row + lane / 2, first_rank + lane % 2 * 8);
  const int64_t pitch = kRowsAtOnce * part.x.row_stride,
                thin_pitch = kStepRows * part.thin.row_stride;
  const int own_rows = fetched_col < part.cols ? rows - thread / kRuns : 0;
  const auto fetch = [&](int step) {
    Shared::Stage& stage = shared.stages[unsigned(step) % kStages];
    if (step < steps) {
#pragma unroll
      for (int i = 0; i < kStepRows; i += kRowsAtOnce, x += pitch) {
        const bool is_inside = step * kStepRows + i < own_rows;
        detail::copy_vector(&stage.x[i + thread / kRuns][thread % kRuns], is_inside ? x : origin,
                            is_inside ? kVectorBytes : 0);
      }
      if (kHasGradient && warp == 0) {
        const bool is_inside = step * kStepRows + lane / 2 < rows;
        detail::copy_vector(&stage.thin[lane / 2][lane % 2], is_inside ? thin : origin,
                            is_inside ? kVectorBytes : 0);
        thin += thin_pitch;
      }
    }
    detail::close_copy_group();
  };

  // Each thread adds up one value of all the warps' sums.
  const int summed_row = thread % 64 / 8 + thread / 64 % 2 * 8;
  float* projected = part.projection +
                     (int64_t(col_block) * p.job.rows + first_row + summed_row) * padded_rank +
                     first_rank + thread / 128 * 8 + thread % 8;
  const auto store_projection = [&](int step) {
    float sum = 0;
#pragma unroll
    for (int other = 0; other < kWarps; ++other)
      sum += reinterpret_cast<const float*>(shared.projections[step & 1][other])[thread];
    if (step * kStepRows + summed_row < rows) *projected = sum;
    projected += kStepRows * padded_rank;
  };

  wait_once_computed(x, projected);
#pragma unroll
  for (int step = 0; step < kStages - 1; ++step) fetch(step);
  const Mask mask(kDrops ? *p.job.seed : 0, part.dropout);
  Words factor[2][2];
  if constexpr (kProjects) {
    part.factor.dtype == DType::f32 ? load_factor<T, float>(part, first_rank + g, col, factor)
                                    : load_factor<T, T>(part, first_rank + g, col, factor);
  }
  float gradient[2][4][4] = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    detail::wait_for_copies<kStages - 2>();
    __syncthreads();
    fetch(step + kStages - 1);
    if (kProjects && step > 0) store_projection(step - 1);
    const Shared::Stage& stage = shared.stages[unsigned(step) % kStages];
    Words across_rows;
#pragma unroll
    for (int i = 0; i < 4 * kHasGradient; ++i)
      across_rows.values[i] = transposed(stage.thin[g + i / 2 * 8][i % 2].values[q]);
    float projection[2][4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Words upper = stage.x[g][warp * 8 + half * 4 + q];
      Words lower = stage.x[g + 8][warp * 8 + half * 4 + q];
      if constexpr (kDrops) {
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
        multiply_add<T>(gradient[half][w], across_rows, transposed(upper.values[w]),
                        transposed(lower.values[w]));
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kProjects; ++i) {
      shared.projections[step & 1][warp][i][lane] = {projection[i / 2][i % 2 * 2],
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
DeviceFunction& function_for(const Sweep& job) {
  constexpr int kBytes = sizeof(Shared);
  static DeviceFunction both(sweep_adapters<T, true, true, false>, kBytes);
  static DeviceFunction projects[] = {{sweep_adapters<T, true, false, false>, kBytes},
                                      {sweep_adapters<T, true, false, true>, kBytes}};
  static DeviceFunction has_gradient[] = {{sweep_adapters<T, false, true, false>, kBytes},
                                          {sweep_adapters<T, false, true, true>, kBytes}};
  const SweepPart& part = job.parts[0];
  const bool drops = job.seed;
  return !part.gradient ? projects[drops] : part.projection ? both : has_gradient[drops];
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
  auto& function =
      job.parts[0].x.dtype == DType::f16 ? function_for<f16>(job) : function_for<bf16>(job);
  const Grid grid{dim3(across * ceil_div(job.rows, job.rows_of_block)), kThreads, sizeof(Shared)};
  return function.launch(grid, &params, device, stream);
}

}  // namespace cutlass_ops
