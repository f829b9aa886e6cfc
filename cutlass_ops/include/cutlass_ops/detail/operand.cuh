// One operand's share of a pipeline stage: kExtent rows of a, or columns of b, by kDepth of K.
#pragma once

#include "cutlass_ops/detail/async_copy.cuh"

namespace cutlass_ops::detail {

template <class T, int kExtent_, int kDepth_, bool kMajorK_, int kThreads>
class Operand {
  static constexpr int kVector = 16 / sizeof(T);
  static constexpr int kLines = kMajorK_ ? kExtent_ : kDepth_;
  static constexpr int kLength = kMajorK_ ? kDepth_ : kExtent_;
  static constexpr int kPerLine = kLength / kVector < kThreads ? kLength / kVector : kThreads;
  static constexpr int kLinesPerPass = kThreads / kPerLine;

 public:
  using Element = T;
  static constexpr int kExtent = kExtent_, kDepth = kDepth_;
  static constexpr bool kMajorK = kMajorK_;
  // Either a swizzle or padding keeps the reads of each math free of bank conflicts. Copies are
  // faster into lines that are not padded.
  static constexpr bool kSwizzled = sizeof(T) == 2 && (kLength == 32 || kLength % 64 == 0);
  static constexpr int kPadding = sizeof(T) == 2 ? 8 : kMajorK ? 4 : 32 / sizeof(T);
  static constexpr int kPitch = kLength + (kSwizzled ? 0 : kPadding);
  static constexpr int kElements = kLines * kPitch;

  __device__ static constexpr int offset_in_line(int line, int place) {
    const int twist = !kSwizzled ? 0 : kLength == 32 ? line >> 1 & 3 : line & 7;
    return line * kPitch + (place ^ twist * kVector);
  }

  // Offsets add up unless kSwizzled.
  __device__ static constexpr int offset(int index, int k) {
    return kMajorK ? offset_in_line(index, k) : offset_in_line(k, index);
  }

  // Lines that are not `aligned` to 16 bytes, or that end inside a vector, are copied by elements.
  __device__ Operand(const T* corner, int64_t line_stride, int extent, bool aligned, int thread)
      : aligned_(aligned),
        line_(kThreads % kPerLine && thread >= kLinesPerPass * kPerLine ? kLines
                                                                        : thread / kPerLine),
        slot_(thread % kPerLine),
        extent_(extent),
        line_stride_(line_stride),
        next_(corner + line_ * line_stride + slot_ * kVector) {}

  // Copies the next kDepth values of K, of which `depth` are left. Zeros fill the rest.
  __device__ __forceinline__ void load_async(T* stage, int depth) {
    const int length = kMajorK ? depth : extent_, lines = kMajorK ? extent_ : depth;
    if (aligned_ && (length >= kLength || length % kVector == 0)) {
      for_each_piece<kVector>(stage, [&](T* target, const T* source, int line, int place, int) {
        copy_vector(target, source, line < lines && place < length ? 16 : 0);
      });
    } else {
      for_each_piece<1>(stage, [&](T* target, const T* source, int line, int place, int) {
        copy_element(target, source, line < lines && place < length);
      });
    }
    advance();
  }

  // Whether a stage that is inside K needs no checks.
  __device__ bool is_whole() const { return aligned_ && extent_ >= kExtent; }

  // One of several parts of such a stage. The last moves on to the next stage.
  __device__ __forceinline__ void load_whole_async(T* stage, int part, int parts) {
    for_each_piece<kVector>(stage, [&](T* target, const T* source, int, int, int pass) {
      if (pass % parts == part) copy_vector(target, source);
    });
    if (part == parts - 1) advance();
  }

 private:
  __device__ void advance() { next_ += kMajorK ? kDepth : kDepth * line_stride_; }

  template <int kPiece, class Copy>
  __device__ __forceinline__ void for_each_piece(T* stage, Copy copy) const {
    constexpr bool kEven = kThreads % kPerLine == 0 && kLines % kLinesPerPass == 0 &&
                           kLength % (kPerLine * kVector) == 0;
    const int first = slot_ * kPiece;
    const T* const source = next_ + slot_ * (kPiece - kVector);
#pragma unroll(kPiece == kVector || sizeof(T) > 2 ? kLines : 1)
    for (int line = 0; line < kLines; line += kLinesPerPass) {
#pragma unroll
      for (int place = 0; place < kLength; place += kPerLine * kPiece) {
        if (kEven || (line_ + line < kLines && first + place < kLength)) {
          copy(stage + offset_in_line(line_ + line, first + place),
               source + line * line_stride_ + place, line_ + line, first + place,
               line / kLinesPerPass);
        }
      }
    }
  }

  bool aligned_;
  int line_, slot_, extent_;
  int64_t line_stride_;
  const T* next_;
};

}  // namespace cutlass_ops::detail
