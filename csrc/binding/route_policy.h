// Which of the calls that the menu can serve are better left to torch.
#pragma once

#include <c10/util/FunctionRef.h>

#include "binding/arguments.h"

namespace cutlass_ops {

// Null if routing is to take the call. `problem` is asked only where the shape matters.
const char* reason_to_keep(const Arguments& arguments, const Menu& menu, const Device& device,
                           int tuning_slot, c10::function_ref<Problem()> problem);

}  // namespace cutlass_ops
