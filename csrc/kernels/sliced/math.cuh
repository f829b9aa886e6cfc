// The sums of one thread of a sliced kernel, on CUDA cores or on float64 tensor cores. A group of
// kThreads covers the tile, and `multiply` takes kStep values of K.
#pragma once

#include "cute/arch/mma_sm90.hpp"
#include "kernels/output.cuh"

namespace cutlass_ops::sliced {

// 8 x 8 float32 sums, which is what CUDA cores need to run near their peak.
template <class A, class B>
struct SimtMath {
  static constexpr int kRows = 8, kCols = 8, kStep = 4;
  static constexpr int kDown = A::kExtent / kRows, kAcross = B::kExtent / kCols;
  static constexpr int kThreads = kDown * kAcross;
  static_assert(kAcross <= 8, "wider warps would read with bank conflicts");

  int thread;
  float sums[kRows][kCols] = {};

  __device__ int row(int i) const { return index_of<A>(thread / kAcross, i); }
  __device__ int col(int j) const { return index_of<B>(thread % kAcross, j); }

  struct Values {
    float a[kRows][kStep], b[kCols][kStep];
  };

  __device__ __forceinline__ Values read(const float* stage_a, const float* stage_b) const {
    Values values;
    read_operand<A>(stage_a, thread / kAcross, values.a);
    read_operand<B>(stage_b, thread % kAcross, values.b);
    return values;
  }

  __device__ __forceinline__ void multiply(const Values& values) {
    const auto& [a, b] = values;
    // Uses up each vector of b before the next, so that few are in registers at a time.
#pragma unroll
    for (int step = 0; step < kCols * kStep; ++step) {
      const int j = B::kMajorK ? step / kStep : step % kCols;
      const int k = B::kMajorK ? step % kStep : step / kCols;
#pragma unroll
      for (int i = 0; i < kRows; ++i) sums[i][j] += a[i][k] * b[j][k];
    }
  }

 private:
  template <class Operand>
  __device__ static int index_of(int place, int i) {
    return Operand::kMajorK ? place + i * (Operand::kExtent / 8)
                            : place * 4 + i % 4 + i / 4 * (Operand::kExtent / 2);
  }

  template <class Operand>
  __device__ __forceinline__ static void read_operand(const float* stage, int place,
                                                      float (&values)[8][4]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int offset = Operand::kMajorK
                             ? Operand::offset(index_of<Operand>(place, i), 0)
                             : Operand::offset(index_of<Operand>(place, i % 2 * 4), i / 2);
      const auto run = *reinterpret_cast<const Vector<float, 4>*>(stage + offset);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        (Operand::kMajorK ? values[i][e] : values[i % 2 * 4 + e][i / 2]) = run.values[e];
      }
    }
  }
};

// A warp's kWarpM x kWarpN sums by Hopper's 16 x 8 x 8 instruction, which CUTLASS's float64
// iterators cannot feed. float32 operands widen exactly, so they lose nothing to IEEE float32.
template <class A, class B, int kWarpM, int kWarpN>
struct DmmaMath {
  static constexpr int kRows = kWarpM / 8, kCols = kWarpN / 4, kStep = 8;
  static constexpr int kAcross = B::kExtent / kWarpN;
  static constexpr int kThreads = 32 * A::kExtent / kWarpM * kAcross;

  int thread;
  double sums[kRows][kCols] = {};

  __device__ int row(int i) const {
    return thread / 32 / kAcross * kWarpM + i * 8 + thread % 32 / 4;
  }
  __device__ int col(int j) const { return left() + j / 2 * 8 + thread % 4 * 2 + j % 2; }

  template <class T>
  struct Values {
    T a[kRows / 2][4], b[kCols];
  };

  template <class T>
  __device__ __forceinline__ Values<T> read(const T* stage_a, const T* stage_b) const {
    const T* own_a = stage_a + A::offset(row(0), thread % 4);
    const T* own_b = stage_b + B::offset(left() + thread % 32 / 4, thread % 4);
    Values<T> values;
#pragma unroll
    for (int j = 0; j < kCols; ++j) values.b[j] = own_b[B::offset(j / 2 * 8, j % 2 * 4)];
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      values.a[i / 4][i % 4] = own_a[A::offset(i / 4 * 16 + i % 2 * 8, i / 2 % 2 * 4)];
    }
    return values;
  }

  template <class T>
  __device__ __forceinline__ void multiply(const Values<T>& values) {
    const auto& b = values.b;
#pragma unroll
    for (int i = 0; i < kRows; i += 2) {
      const auto& a = values.a[i / 2];
#pragma unroll
      for (int j = 0; j < kCols; j += 2) {
        double &w = sums[i][j], &x = sums[i][j + 1], &y = sums[i + 1][j], &z = sums[i + 1][j + 1];
        cute::SM90::MMA_16x8x8_F64F64F64F64_TN::fma(w, x, y, z, a[0], a[1], a[2], a[3], b[j],
                                                    b[j + 1], w, x, y, z);
      }
    }
  }

 private:
  __device__ int left() const { return thread / 32 % kAcross * kWarpN; }
};

}  // namespace cutlass_ops::sliced
