// Has torch's `linear` add its bias in the product, whatever the strides of its input.
#pragma once

namespace cutlass_ops {

void set_linear_override(bool on);

}  // namespace cutlass_ops
