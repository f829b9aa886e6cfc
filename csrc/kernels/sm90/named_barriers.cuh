// The eight named barriers that CUTLASS leaves to a kernel.
#pragma once

#include <cstdint>

namespace cutlass_ops::sm90 {

constexpr uint32_t kFirstTileLoaded = 0, kStoreBegins = 1;
// Each of these is a pair, with one for each warp group.
constexpr uint32_t kOfGroup = 2, kTransposed = 4, kScalesCopied = 6;

}  // namespace cutlass_ops::sm90
