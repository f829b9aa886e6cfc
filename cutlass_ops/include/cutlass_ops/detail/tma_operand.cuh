// The TMA loads of one operand of a wgmma product.
#pragma once

#include "cute/arch/copy_sm90_tma.hpp"
#include "cute/tensor.hpp"
#include "cutlass_ops/detail/tensor_map.cuh"

namespace cutlass_ops::detail {

// A stage has kExtent values of M or N by kTileK of K: kBoxes boxes of kRows swizzled rows, as
// CUTLASS lays it out. The blocks that share it each load some rows of every box, and multicast
// them.
template <class T, class Atom, int kExtent, int kTileK, bool kMajorK>
struct TmaOperand {
  static constexpr int kCols = cute::size<kMajorK ? 1 : 0>(Atom{});
  static constexpr int kRows = kMajorK ? kExtent : kTileK;
  static constexpr int kBoxes = (kMajorK ? kTileK : kExtent) / kCols;
  static constexpr int kRowBytes = kCols * sizeof(T), kBytes = kBoxes * kRows * kRowBytes;
  static constexpr int kMostSharers = 4;
  static_assert(kRows <= 256 && kRows * kRowBytes % (128 * kMostSharers) == 0);

  cudaError_t describe(const RowMajor& stored, int sharers = 1, bool as_tf32 = false) {
    own_rows = kRows / sharers;
    end = kMajorK ? stored.rows : stored.cols;
    return encode_tensor_map(map, stored, {own_rows, kRowBytes, as_tf32});
  }

  // `start` is along M or N. Unsigned, since the last slice's steps past K can pass 2^31.
  __device__ __forceinline__ void load(void* stages, int stage, uint64_t* barrier, unsigned start,
                                       unsigned step, int matrix = 0, int sharer = 0,
                                       uint16_t sharers = 0) const {
    constexpr auto kHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    const int first = sharer * own_rows;
    char* const target = static_cast<char*>(stages) + stage * kBytes + first * kRowBytes;
    const unsigned k = step * kTileK, row = kMajorK ? inside(start + first) : k + first;
    const auto each_box = [&](auto copy) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        const unsigned col = kMajorK ? k + box * kCols : inside(start + box * kCols);
        copy(target + box * kRows * kRowBytes, int(col), int(row), matrix);
      }
    };
    if (own_rows == kRows) {
      each_box([&](auto... box) { cute::SM90_TMA_LOAD_3D::copy(&map, barrier, kHint, box...); });
    } else {
      each_box([&](auto... box) {
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, barrier, sharers, kHint, box...);
      });
    }
  }

  // TMA is far slower to fill a box with zeros than to load it. One that starts past M or N feeds
  // only sums that are never stored, so it loads the first box instead.
  __device__ __forceinline__ unsigned inside(unsigned index) const {
    return index < end ? index : 0;
  }

  CUtensorMap map;
  int own_rows;
  unsigned end;  // of M or N
};

}  // namespace cutlass_ops::detail
