// The widths that the passes between a block's products take: multiples of a step, up to a limit.
#pragma once

namespace cutlass_ops {

constexpr int kNormStep = 8, kMostNormWidth = 8192;
constexpr int kHeadStep = 8, kMostHeadWidth = 256, kRotaryStep = 16;

// An adapter's rank is padded to slabs, of which one mma takes one. The ranks of one input are
// padded to a step of K in the product that they join.
constexpr int kRankStep = 16, kLowRankStep = 64;
// Of a 4-bit weight whose scales are quantized too.
constexpr int kScalesInOuterBlock = 256;

}  // namespace cutlass_ops
