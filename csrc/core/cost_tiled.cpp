// The time of the kernels that take one fixed tile for each block.
#include "core/work.h"

namespace cutlass_ops::cost {

// Blocks that share an SM share its math, and hide each other's latency.
Times tiled_times(const Work& w) {
  const TiledCosts& costs = w.kernel.kind == Kind::mma      ? kMma
                            : w.kernel.kind == Kind::sliced ? kSliced
                            : w.kernel.kind == Kind::dmma   ? kDmma
                                                            : kSimt;
  const double fetched = w.steps * (w.a_bytes + w.b_bytes);
  // Some kernels copy an unaligned operand by elements.
  const int by_elements =
      !lines_aligned(w.plan.a.matrix, kVectorBytes) + !lines_aligned(w.plan.b.matrix, kVectorBytes);
  const double step =
      w.step_math + costs.by_elements * by_elements * (w.tile.m + w.tile.n) * w.tile.k;
  const double waves = std::ceil(w.turns / w.kernel.blocks_per_sm);
  const double ragged = !lines_aligned(w.out, kVectorBytes) ? 1
                        : w.problem.n % w.tile.n            ? w.cols / w.problem.n
                                                            : 0;
  const double store = (1 + costs.ragged * ragged) *
                       (w.rows * w.cols * (w.out.col_stride == 1 ? 1 : costs.scatter) +
                        costs.idle_share * w.tile.m * w.tile.n) *
                       (w.has_c ? costs.with_c : 1) * costs.store;
  const double busy = w.turns * (w.steps * step + store);
  const double waiting = waves * (costs.block + w.steps * (costs.step + costs.alone * step) +
                                  costs.store_alone * store);
  // Each element of a result that is written by columns is a request of its own.
  const double scattered =
      w.out.col_stride == 1 || w.problem.n == 1 ? 0 : kScatteredBytes * w.rows * w.cols;
  const double launches = w.kernel.kind == Kind::simt3x ? w.plan.slices : 1;
  return {
      launches * (costs.start + costs.full_start * w.crowding(costs.full * w.kernel.blocks_per_sm)),
      launches * busy * w.cycle, launches * waiting * w.cycle,
      (costs.dram + costs.shallow / w.steps) * w.dram() *
          w.unfairness(kUnfairness / (waves * waves)),
      launches * costs.l2 * w.l2(fetched + scattered)};
}

}  // namespace cutlass_ops::cost
