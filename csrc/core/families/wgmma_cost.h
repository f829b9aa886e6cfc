// The time of the TMA and wgmma kernels.
#pragma once

#include "core/work.h"

namespace cutlass_ops::cost {

Times wgmma_times(const Work& work, bool pingpong);

}  // namespace cutlass_ops::cost
