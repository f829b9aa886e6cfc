// The tunings that the process has loaded. A slot is a GPU's index, or minus the arch of a typical
// one.
#pragma once

#include "core/tuning.h"

namespace cutlass_ops {

// Replaces them all. Other threads may be multiplying meanwhile.
void load_tunings(std::map<int, Tuning> tunings);

// Null if the slot has none. It stays valid until this thread asks again.
const Tuning* loaded_tuning(int slot);

}  // namespace cutlass_ops
