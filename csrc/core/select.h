// Selection: a pure function of the menu, the problem and the device.
#pragma once

#include <vector>

#include "core/plan.h"
#include "core/tuning.h"

namespace cutlass_ops {

// What the caller insists on.
struct Request {
  const Kernel* kernel = nullptr;
  int64_t slices = 0;  // 0 leaves it open
  const Tuning* tuning = nullptr;
  // Sums each element's K in one order, whatever M is, so that a row keeps its bits.
  bool whole_k = false;
};

// Both throw std::runtime_error, with the reason, when no kernel can run the problem.
Plan select(const Menu& menu, const Problem& problem, const Device& device, const Request& request);

// The plan of select(), and then every other that can run, cheapest first.
std::vector<Plan> candidates(const Menu& menu, const Problem& problem, const Device& device,
                             const Request& request);

}  // namespace cutlass_ops
