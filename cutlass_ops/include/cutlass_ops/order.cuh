// How a matrix lies in memory.
#pragma once

namespace cutlass_ops {

enum class Order { row, col };

}  // namespace cutlass_ops
