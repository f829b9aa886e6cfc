// One thread's kRows x kCols sums on CUDA cores. Float32 needs 8 x 8 to run near the peak.
#pragma once

namespace cutlass_ops::detail {

template <class A, class B, int kRows_, int kCols_>
struct SimtMath {
  using T = typename A::Element;
  static constexpr int kRows = kRows_, kCols = kCols_, kStep = 16 / sizeof(T);
  static constexpr int kAcross = B::kExtent / kCols, kThreads = A::kExtent / kRows * kAcross;

  int thread;
  T sums[kRows][kCols] = {};

  __device__ int row(int i) const { return index_of<A, kRows>(thread / kAcross, i); }
  __device__ int col(int j) const { return index_of<B, kCols>(thread % kAcross, j); }

  struct Values {
    T a[kRows][kStep], b[kCols][kStep];
  };

  __device__ __forceinline__ Values read(const T* stage_a, const T* stage_b, int k) const {
    Values values;
    read_operand<A>(stage_a + A::offset(0, k), thread / kAcross, values.a);
    read_operand<B>(stage_b + B::offset(0, k), thread % kAcross, values.b);
    return values;
  }

  __device__ __forceinline__ void multiply(const Values& values) {
    // Uses up each vector of b before the next, so that few are in registers at a time.
#pragma unroll
    for (int step = 0; step < kCols * kStep; ++step) {
      const int j = B::kMajorK ? step / kStep : step % kCols;
      const int k = B::kMajorK ? step % kStep : step / kCols;
#pragma unroll
      for (int i = 0; i < kRows; ++i) sums[i][j] += values.a[i][k] * values.b[j][k];
    }
  }

 private:
  struct alignas(16) Run {
    T values[kStep];
  };

  // Threads interleave by stored rows, or within a row by vectors.
  template <class Operand, int kCount>
  __device__ static int index_of(int place, int i) {
    constexpr int kPlaces = Operand::kExtent / kCount;
    return Operand::kMajorK ? place + i * kPlaces
                            : (place + i / kStep * kPlaces) * kStep + i % kStep;
  }

  template <class Operand, int kCount>
  __device__ __forceinline__ static void read_operand(const T* stage, int place,
                                                      T (&values)[kCount][kStep]) {
#pragma unroll
    for (int turn = 0; turn < kCount; ++turn) {
      const int i = Operand::kMajorK ? turn : turn % (kCount / kStep) * kStep;
      const int k = Operand::kMajorK ? 0 : turn / (kCount / kStep);
      const Run run = *reinterpret_cast<const Run*>(
          stage + Operand::offset(index_of<Operand, kCount>(place, i), k));
#pragma unroll
      for (int e = 0; e < kStep; ++e) {
        (Operand::kMajorK ? values[i][e] : values[i + e][k]) = run.values[e];
      }
    }
  }
};

}  // namespace cutlass_ops::detail
