// The widths that the passes between a block's products take: multiples of a step, up to a limit.
#pragma once

namespace cutlass_ops {

constexpr int kNormStep = 8, kMostNormWidth = 8192;
constexpr int kHeadStep = 8, kMostHeadWidth = 256, kRotaryStep = 16;

}  // namespace cutlass_ops
