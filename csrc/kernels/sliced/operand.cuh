// One operand's share of a pipeline stage: kExtent rows of a, or columns of b, by kDepth values of
// K.
#pragma once

#include "kernels/async_copy.cuh"
#include "kernels/output.cuh"

namespace cutlass_ops::sliced {

template <class T, int kExtent_, int kDepth, bool kMajorK_, int kThreads>
class Operand {
  static constexpr int kVector = kVectorBytes / sizeof(T);
  static constexpr int kLines = kMajorK_ ? kExtent_ : kDepth,
                       kLength = kMajorK_ ? kDepth : kExtent_;
  static constexpr int kLinesPerPass = kThreads / (kLength / kVector);
  static_assert(kLines % kLinesPerPass == 0);

 public:
  static constexpr int kExtent = kExtent_;
  static constexpr bool kMajorK = kMajorK_;
  // The padding keeps the reads of either math free of bank conflicts.
  static constexpr int kPitch = kLength + (kMajorK ? 4 : 32 / sizeof(T));
  static constexpr int kElements = kLines * kPitch;

  __device__ static constexpr int offset(int index, int k) {
    return kMajorK ? index * kPitch + k : k * kPitch + index;
  }

  __device__ Operand(const T* corner, int64_t line_stride, int extent)
      : line_(threadIdx.x / (kLength / kVector)),
        place_(threadIdx.x % (kLength / kVector) * kVector),
        extent_(extent),
        line_stride_(line_stride),
        next_(corner + line_ * line_stride + place_) {}

  // Copies the next kDepth values of K, of which `depth` are left. Zeros fill the rest.
  __device__ __forceinline__ void load_async(T* stage, int depth) {
    const int bytes = max(0, min((kMajorK ? depth : extent_) - place_, kVector)) * sizeof(T);
#pragma unroll
    for (int line = 0; line < kLines; line += kLinesPerPass) {
      copy_vector(stage + (line_ + line) * kPitch + place_, next_ + line * line_stride_,
                  line_ + line < (kMajorK ? extent_ : depth) ? bytes : 0);
    }
    next_ += kMajorK ? kDepth : kDepth * line_stride_;
  }

 private:
  int line_, place_, extent_;
  int64_t line_stride_;
  const T* next_;
};

}  // namespace cutlass_ops::sliced
