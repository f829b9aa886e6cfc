// One operand's share of a pipeline stage: kExtent rows of a, or columns of b, by kTileK of K.
// Below, a row is a row as stored: it runs along the contiguous dimension.
#pragma once

#include "cutlass_ops/detail/async_copy.cuh"

namespace cutlass_ops::detail {

template <class T, int kExtent_, int kTileK_, bool kMajorK_, int kThreads, bool kForDmma = false,
          bool kCachesWhole = false>
class Operand {
  static constexpr int kVector = 16 / sizeof(T);
  static constexpr int kRows = kMajorK_ ? kExtent_ : kTileK_;
  static constexpr int kLength = kMajorK_ ? kTileK_ : kExtent_;
  static constexpr int kThreadsPerRow = kLength / kVector < kThreads ? kLength / kVector : kThreads;
  static constexpr int kRowsPerPass = kThreads / kThreadsPerRow;

 public:
  using Element = T;
  static constexpr int kExtent = kExtent_, kTileK = kTileK_;
  static constexpr bool kMajorK = kMajorK_;
  // Either a swizzle or padding keeps the reads of each math free of bank conflicts. Copies are
  // faster into rows that are not padded.
  static constexpr bool kSwizzled =
      sizeof(T) == 2 ? kLength == 32 || kLength % 64 == 0 : sizeof(T) == 8 && kForDmma;
  static_assert(!kSwizzled || kLength % 16 == 0);
  static constexpr int kPadding = sizeof(T) == 2 ? 8 : kMajorK ? 4 : 32 / sizeof(T);
  static constexpr int kPitch = kLength + (kSwizzled ? 0 : kPadding);
  static constexpr int kElements = kRows * kPitch;

  __device__ static constexpr int stored_offset(int row, int place) {
    if (kSwizzled && sizeof(T) == 8) {
      // Four rows of four values fill the banks. In two terms, so that the first stays a constant.
      return row * kPitch + (place & ~15) + ((place & 15) ^ (row & 3) * 4);
    }
    const int twist = !kSwizzled ? 0 : kLength == 32 ? row >> 1 & 3 : row & 7;
    return row * kPitch + (place ^ twist * kVector);
  }

  // Offsets add up unless kSwizzled.
  __device__ static constexpr int offset(int index, int k) {
    return kMajorK ? stored_offset(index, k) : stored_offset(k, index);
  }

  // Rows that are not `aligned` to 16 bytes, or that end inside a vector, are copied by elements.
  // A `cached` operand is read through L1. In whole stages that costs the main loop some
  // instructions, and so it takes kCachesWhole.
  __device__ Operand(const T* corner, int64_t ld, int extent, bool aligned, int thread,
                     bool cached = false)
      : aligned_(aligned),
        cached_(cached),
        row_(kThreads % kThreadsPerRow && thread >= kRowsPerPass * kThreadsPerRow
                 ? kRows
                 : thread / kThreadsPerRow),
        slot_(thread % kThreadsPerRow),
        extent_(extent),
        ld_(ld),
        next_(corner + row_ * ld + slot_ * kVector) {}

  // Copies the next kTileK values of K, of which `k_left` are left. Zeros fill the rest.
  __device__ __forceinline__ void load_async(T* stage, int k_left) {
    const int length = kMajorK ? k_left : extent_, rows = kMajorK ? extent_ : k_left;
    if (aligned_ && (length >= kLength || length % kVector == 0)) {
      // One branch for the stage, which costs less than a choice for each piece.
      cached_ ? load_vectors<true>(stage, rows, length) : load_vectors<false>(stage, rows, length);
    } else if constexpr (sizeof(T) > 2) {
      for_each_piece<1>(stage, [&](T* target, const T* source, int row, int place, int) {
        copy_element(target, source, row < rows && place < length);
      });
    } else {
      load_through_registers(stage, rows, length);
    }
    advance();
  }

  // Whether a stage that is inside K needs no checks.
  __device__ bool is_whole() const { return aligned_ && extent_ >= kExtent; }

  // One of several parts of such a stage. The last moves on to the next stage.
  __device__ __forceinline__ void load_whole_async(T* stage, int part, int parts) {
    for_each_piece<kVector>(stage, [&](T* target, const T* source, int, int, int pass) {
      if (pass % parts != part) return;
      if (kCachesWhole && cached_) return copy_vector(target, source, 16, true);
      copy_vector(target, source);
    });
    if (part == parts - 1) advance();
  }

 private:
  __device__ void advance() { next_ += kMajorK ? kTileK : kTileK * ld_; }

  template <bool kCached>
  __device__ __forceinline__ void load_vectors(T* stage, int rows, int length) const {
    for_each_piece<kVector>(stage, [&](T* target, const T* source, int row, int place, int) {
      copy_vector(target, source, row < rows && place < length ? 16 : 0, kCached);
    });
  }

  // No asynchronous copy is as small as 16 bits. So several passes are read before any is written,
  // and share one wait for memory.
  __device__ __forceinline__ void load_through_registers(T* stage, int rows, int length) const {
    constexpr int kPasses = kRows % (2 * kRowsPerPass) == 0 ? 2 : 1;
    constexpr int kBatch = kPasses * kRowsPerPass;
#pragma unroll 1
    for (int top = 0; top < kRows; top += kBatch) {
      T values[kPasses][(kLength + kThreadsPerRow - 1) / kThreadsPerRow];
      const auto read = [&](T*, const T* source, int row, int place, int pass) {
        values[pass][(place - slot_) / kThreadsPerRow] =
            row < rows && place < length ? *source : T(0.0f);
      };
      const auto write = [&](T* target, const T*, int, int place, int pass) {
        *target = values[pass][(place - slot_) / kThreadsPerRow];
      };
      for_each_piece<1, kBatch>(stage, read, top);
      for_each_piece<1, kBatch>(stage, write, top);
    }
  }

  // Of kCount rows from `top` on.
  template <int kPiece, int kCount = kRows, class Copy>
  __device__ __forceinline__ void for_each_piece(T* stage, Copy copy, int top = 0) const {
    constexpr bool kEven = kThreads % kThreadsPerRow == 0 && kRows % kRowsPerPass == 0 &&
                           kLength % (kThreadsPerRow * kVector) == 0;
    const int first = slot_ * kPiece;
    const T* const source = next_ + slot_ * (kPiece - kVector);
#pragma unroll
    for (int pass = 0; pass * kRowsPerPass < kCount; ++pass) {
      const int row = top + pass * kRowsPerPass;
#pragma unroll
      for (int place = 0; place < kLength; place += kThreadsPerRow * kPiece) {
        if (kEven || (row_ + row < kRows && first + place < kLength)) {
          copy(stage + stored_offset(row_ + row, first + place), source + row * ld_ + place,
               row_ + row, first + place, pass);
        }
      }
    }
  }

  bool aligned_, cached_;
  int row_, slot_, extent_;
  int64_t ld_;
  const T* next_;
};

}  // namespace cutlass_ops::detail
