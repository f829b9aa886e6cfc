// The TMA loads of one operand of a wgmma product.
#pragma once

#include "cute/arch/copy_sm90_tma.hpp"
#include "cutlass_ops/detail/tensor_map.cuh"

namespace cutlass_ops::detail {

// A stage has `extent` values of M or N by kTileK of K, as boxes of swizzled rows. The blocks that
// share it each load some rows of every box, and multicast them.
//
// TMA takes about three times as long to fill a row with zeros as to load it. What lies past M or N
// feeds only sums that are never stored, so it is left out where it can be.
template <class T, int kTileK, bool kMajorK>
class TmaOperand {
  static constexpr int kLineBytes = 128, kLine = kLineBytes / sizeof(T);
  static constexpr int kDepthBytes = kTileK * sizeof(T);

 public:
  // What one block loads in each step of a tile.
  struct Part {
    const CUtensorMap* map;
    unsigned start;  // along M or N
    int first_row, boxes;
    int offset, box_extent;   // in the stage, and along M or N
    uint32_t arriving_bytes;  // from all the sharers
  };

  // `row_bytes` is that of a box whose rows run along M or N.
  cudaError_t describe(const RowMajor& stored, int extent, int row_bytes = kLineBytes,
                       int sharers = 1, bool as_tf32 = false) {
    extent_ = extent;
    end_ = kMajorK ? stored.rows : stored.cols;
    edge_start_ = ~0u;
    sharers_ = sharers;
    own_rows_ = (kMajorK ? extent : kTileK) / sharers;
    box_log2_ = __builtin_ctz(row_bytes / sizeof(T));
    return encode_tensor_map(maps_[0], stored,
                             {own_rows_, kMajorK ? kLineBytes : row_bytes, as_tf32});
  }

  // For tiles that start on multiples of the extent and end at `covered`. A sharer whose rows are
  // not all there then loads a shorter box. It never loads nothing: its peers would run ahead.
  cudaError_t describe_edge(const RowMajor& stored, int64_t covered, bool as_tf32) {
    if (!kMajorK || covered == end_) return cudaSuccess;
    const int rest = end_ % extent_;
    edge_start_ = end_ - rest;
    whole_at_edge_ = rest / own_rows_;
    short_rows_ = rest % own_rows_ > 0 ? rest % own_rows_ : 1;
    return encode_tensor_map(maps_[1], stored, {short_rows_, kLineBytes, as_tf32});
  }

  __device__ unsigned end() const { return end_; }

  __device__ void prefetch_descriptors() const {
    cute::prefetch_tma_descriptor(maps_);
    if (kMajorK && edge_start_ != ~0u) cute::prefetch_tma_descriptor(maps_ + 1);
  }

  __device__ __forceinline__ Part part(unsigned start, int sharer = 0) const {
    const int first = sharer * own_rows_;
    if constexpr (kMajorK) {
      const int whole = start < edge_start_ ? sharers_ : start == edge_start_ ? whole_at_edge_ : 0;
      const int rows = whole * own_rows_ + (sharers_ - whole) * short_rows_;
      return {maps_ + (sharer >= whole),
              start + first < end_ ? start + first : 0,
              first,
              kDepthBytes / kLineBytes,
              first * kLineBytes,
              int(extent_),
              uint32_t(rows * kDepthBytes)};
    } else {
      const int inside = start < end_ ? min(end_ - start, extent_) : 1;
      const int boxes = ((inside - 1) >> box_log2_) + 1;
      return {maps_,
              start < end_ ? start : 0,
              first,
              boxes,
              first * int(sizeof(T)) << box_log2_,
              1 << box_log2_,
              uint32_t(boxes * kDepthBytes << box_log2_)};
    }
  }

  __device__ bool is_shared() const { return sharers_ > 1; }

  // In straight code, since one warp's instructions can be what binds a main loop. A stage has up
  // to kMostBoxes along M or N. The step is unsigned, since the last slice's can pass 2^31 values
  // of K.
  template <int kMostBoxes, bool kShared = false>
  __device__ __forceinline__ void load(const Part& part, char* stage, uint64_t* barrier,
                                       unsigned step, int matrix = 0, uint16_t sharers = 0) const {
    // CuTe's loads always pass an L2 policy, which takes this loop two more instructions for each.
    const auto copy = [&](char* target, int col, int row) {
      const uint32_t to = cute::cast_smem_ptr_to_uint(target);
      const uint32_t full = cute::cast_smem_ptr_to_uint(barrier);
      if constexpr (kShared) {
        asm volatile(
            "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
            ".multicast::cluster [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(to),
            "l"(part.map), "r"(full), "r"(col), "r"(row), "r"(matrix), "h"(sharers)
            : "memory");
      } else {
        asm volatile(
            "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
            " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(to),
            "l"(part.map), "r"(full), "r"(col), "r"(row), "r"(matrix)
            : "memory");
      }
    };
#pragma unroll
    for (int box = 0; box < (kMajorK ? kTileK / kLine : kMostBoxes); ++box) {
      char* const target =
          stage + part.offset + box * part.box_extent * (kMajorK ? kLineBytes : kDepthBytes);
      if constexpr (kMajorK) {
        copy(target, step * kTileK + box * kLine, part.start);
      } else {
        if (box > 0 && box >= part.boxes) break;
        copy(target, part.start + box * part.box_extent, step * kTileK + part.first_row);
      }
    }
  }

 private:
  CUtensorMap maps_[1 + kMajorK];
  unsigned extent_, end_, edge_start_;
  int sharers_, own_rows_, box_log2_, whole_at_edge_ = 0, short_rows_ = 0;
};

}  // namespace cutlass_ops::detail
