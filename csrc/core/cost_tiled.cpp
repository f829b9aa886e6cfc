// The time of the kernels that take one fixed tile for each block.
#include "core/work.h"

namespace cutlass_ops::cost {
namespace {

double main_loop_cycles(Kind kind) {
  switch (kind) {
    case Kind::mma:
      return kMmaCycles;
    case Kind::sliced:
      return kSlicedCycles;
    case Kind::shallow:
      return kShallowCycles;
    case Kind::dmma:
      return 0;  // float64 math is slow enough to hide the rest
    default:
      return kSimtCycles;
  }
}

double store_cycles(const Work& w) {
  const double staged = double(w.tile.m) * w.tile.n * w.tile.k / w.kernel.warp.k;
  const double way = w.out.col_stride != 1                ? kScatterCost
                     : strides_aligned(w.out, kVectorBytes) ? 1
                                                          : 2;
  return kStoreCycles * (w.kernel.kind == Kind::shallow ? kShallowStoreCost : 1) / kWarp *
         (staged + w.rows * w.cols * way * (1 + kAddedByC * w.has_c));
}

}  // namespace

Times tiled_times(const Work& w) {
  const bool shallow = w.kernel.kind == Kind::shallow;
  const Tile& warp = w.kernel.warp;
  const double m = w.tile.m, n = w.tile.n, warps = m * n * w.tile.k / (warp.m * warp.n * warp.k);
  const double k = shallow ? std::min<double>(w.tile.k, round_up(w.problem.k, 16)) : w.tile.k;
  const double by_elements = m * !strides_aligned(w.plan.a.matrix, kVectorBytes) +
                             n * !strides_aligned(w.plan.b.matrix, kVectorBytes);
  const double step =
      main_loop_cycles(w.kernel.kind) * w.shared_traffic(k) / kCacheLineBytes +
      kElementLoadCycles * (shallow ? kShallowElementLoadCost : 1) * by_elements * w.tile.k / kWarp;
  const double instructions = warps * kSetupCycles + w.steps * step + store_cycles(w);
  // Each element of a result that is written by columns is a request of its own.
  const double scattered = w.out.col_stride == 1 || shallow ? 0 : kSectorBytes * w.rows * w.cols;
  const double resident =
      std::min(w.device.shared_bytes / w.kernel.shared_bytes, w.kernel.blocks_per_sm);
  Times times = w.times_of({w.steps * m * n * k / w.rate, instructions, instructions / warps,
                            2 + w.steps / std::max(1, w.kernel.stages - 1),
                            w.steps * (w.a_bytes + w.b_bytes) + scattered, resident,
                            std::ceil(w.turns / resident)});
  // Its slices are launched one after another.
  if (w.kernel.kind == Kind::simt3x) {
    for (double* time : {&times.start, &times.math, &times.latency}) *time *= w.plan.slices;
  }
  return times;
}

}  // namespace cutlass_ops::cost
