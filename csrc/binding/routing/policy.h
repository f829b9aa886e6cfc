// Which of the calls that the menu can serve are better left to torch.
#pragma once

#include "binding/call/arguments.h"

namespace cutlass_ops {

// Null if routing is to take the call.
const char* reason_to_keep(const Arguments& arguments, const Problem& problem, const Menu& menu,
                           const Device& device, int tuning_slot);

}  // namespace cutlass_ops
