#include "kernels/common/output.cuh"
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/common/tile_order.cuh"
#include "kernels/passes/passes.h"

namespace cutlass_ops {
namespace {

constexpr int kSide = 64, kRun = 8, kRuns = kSide / kRun, kThreads = 256;
constexpr int kRowsAtOnce = kThreads / kRuns, kTurns = kSide / kRowsAtOnce;

struct Params {
  View sums;
  Output out;
  TileOrder squares;
  int extent, slices;
  Vectorized vectorized;
  bool sums_aligned, upper;
};

// Rows and columns of runs are both free of bank conflicts.
template <class Sum>
struct Square {
  Sum values[kSide][kSide + 1];

  __device__ Sum& at(int row, int col) { return values[row][col ^ ((row ^ col) & 32) / 8]; }
};

__device__ bool is_computed(const Params& p, int row, int col) {
  return max(row, col) < p.extent && (p.upper ? row <= col : row >= col);
}

// Zeros stand for what lies outside the triangle.
template <class T>
__device__ __forceinline__ Vector<Wide<T>, kRun> load_run(const Params& p, int64_t matrix, int row,
                                                          int col) {
  const int64_t offset = offset_of(p.sums, matrix, row, col);
  if (p.sums_aligned && is_computed(p, row, col) && is_computed(p, row, col + kRun - 1))
    return load_wide<T, kRun>(p.sums, offset);
  Vector<Wide<T>, kRun> run{};
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (is_computed(p, row, col + i))
      run.values[i] = load_wide<T, 1>(p.sums, offset + i * p.sums.col_stride).values[0];
  }
  return run;
}

// A block reads one square of the triangle, and writes it there and across the diagonal.
template <class T, bool kInPlace>
__global__ void __launch_bounds__(kThreads, (kInPlace ? 24 : 16) / sizeof(Wide<T>))
    mirror_squares(const Params p) {
  __shared__ Square<Wide<T>> square;
  const TileIndex tile = p.squares[blockIdx.x];
  const int top = (p.upper ? tile.n : tile.m) * kSide, left = (p.upper ? tile.m : tile.n) * kSide;
  const int first_row = threadIdx.x / kRuns, col = threadIdx.x % kRuns * kRun;

  launch_dependents();
  wait_for_earlier_kernels();
  Vector<Wide<T>, kRun> runs[kTurns];
  const auto load = [&](int slice, int turn) {
    return load_run<T>(p, int64_t(tile.matrix) * p.slices + slice,
                       top + first_row + turn * kRowsAtOnce, left + col);
  };
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) runs[turn] = load(0, turn);
  for (int slice = 1; !kInPlace && slice < p.slices; ++slice) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) runs[turn] += load(slice, turn);
  }
#pragma unroll
  for (int i = 0; i < kTurns * kRun; ++i) {
    square.at(first_row + i / kRun * kRowsAtOnce, col + i % kRun) = runs[i / kRun].values[i % kRun];
  }
  __syncthreads();

#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int row = first_row + turn * kRowsAtOnce;
    const auto store = [&](int from_row, int from_col) {
      if (from_row + row >= p.extent) return;
      finish_run<T, kRun>(kInPlace ? Output{p.out.d, {}} : p.out, p.vectorized, tile.matrix,
                          from_row + row, from_col + col, p.extent, runs[turn]);
    };
    if (!kInPlace && top != left) store(top, left);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (!is_computed(p, left + row, top + col + i))
        runs[turn].values[i] = square.at(col + i, row);
    }
    store(left, top);
  }
}

}  // namespace

cudaError_t mirror(const Launch& launch, const View& partials) {
  const bool in_place = !partials.data;
  const Output& out = launch.out;
  const View sums = in_place ? out.d : partials;
  Launch squares = launch;
  squares.triangular = true;
  squares.slices = 1, squares.joined = false;
  const Params params{sums,
                      out,
                      TileOrder(squares, kSide, kSide),
                      int(launch.m),
                      in_place ? 1 : launch.stored_slices(),
                      vectorizable(out, kRun),
                      rows_aligned(sums, kRun),
                      Triangle(launch.m, launch).upper};
#define CUTLASS_OPS_MIRROR(T, ...) {mirror_squares<T, false>, mirror_squares<T, true>},
  static DeviceFunction by_dtype[][2] = {CUTLASS_OPS_GEMM_DTYPES(CUTLASS_OPS_MIRROR)};
  return by_dtype[int(launch.a.dtype)][in_place].launch({params.squares.count(), kThreads}, &params,
                                                        launch.device, launch.stream);
}

}  // namespace cutlass_ops
