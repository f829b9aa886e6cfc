// The kernel for grouped products that nothing faster serves.
#include "core/families/family.h"

namespace cutlass_ops::families {
namespace {

class Plain : public Family {
  bool serves(const Kernel&, Grouped) const override { return true; }
  bool takes_triangles() const override { return false; }
  bool runs_unforced(const Problem& problem) const override { return problem.is_grouped(); }

  // It has no rival, so its time is only a rough one: half the peak rate, and a trip for each step.
  cost::Times times(const cost::Work& w) const override {
    const double math = 2 * w.steps * w.tile.m * w.tile.n * w.tile.k / w.rate;
    return w.times_of({math, 0, 0, w.steps, w.steps * (w.a_bytes + w.b_bytes),
                       double(w.kernel.blocks_per_sm),
                       std::ceil(w.turns / w.kernel.blocks_per_sm)});
  }
};

}  // namespace

const Family& plain() { return instance<Plain>(); }

}  // namespace cutlass_ops::families
