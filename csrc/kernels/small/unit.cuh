// The sums of one unit of a tile, from operands in shared memory with any strides. Operands are
// read an element at a time, which keeps up with global memory for small matrices.
#pragma once

#include "cutlass/arch/mma.h"
#include "kernels/common/cutlass_types.cuh"
#include "kernels/small/panel.cuh"

namespace cutlass_ops {

// Along M or N: which unit this is, of how many, and how much of the tile is inside the matrix.
struct UnitPlace {
  int index, count, extent;
};

// The rows of a, or columns of b, that a thread reads. Those outside repeat the last one inside.
template <class T, int kCount>
class OperandReader {
 public:
  __device__ OperandReader(const SharedMatrix& matrix, int first, int step, int extent)
      : k_pitch_(matrix.col_pitch) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      starts_[i] = matrix.data + min(first + i * step, extent - 1) * matrix.row_pitch;
    }
  }

  // `shift` moves the whole smem tile, to another stage of a pipeline.
  __device__ T operator()(int i, int k, int shift) const {
    return *reinterpret_cast<const T*>(starts_[i] + (k * k_pitch_ + shift));
  }

 private:
  const char* starts_[kCount];
  int k_pitch_;
};

// One thread on CUDA cores. Units interleave, so that neighbouring lanes read neighbouring rows of
// a, or columns of b.
template <class T, int kM, int kN>
struct SimtUnit {
  static constexpr int kRows = kM, kCols = kN;

  UnitPlace m, n;
  Wide<T> sums[kRows][kCols] = {};

  __device__ int row(int r) const { return m.index + r * m.count; }
  __device__ int col(int c) const { return n.index + c * n.count; }

  struct Readers {
    OperandReader<T, kRows> rows;
    OperandReader<T, kCols> cols;
  };

  __device__ Readers readers_of(const SharedMatrix& a, const SharedMatrix& b) const {
    return {{a, m.index, m.count, m.extent}, {b.transposed(), n.index, n.count, n.extent}};
  }

  // Takes every `groups`th step of K, from step `group` on.
  __device__ __forceinline__ void accumulate(const Readers& readers, int shift, int k_extent,
                                             int group, int groups) {
#pragma unroll 2
    for (int k = group; k < k_extent; k += groups) {
      Wide<T> from_b[kCols];
#pragma unroll
      for (int c = 0; c < kCols; ++c) from_b[c] = Wide<T>(readers.cols(c, k, shift));
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const Wide<T> from_a(readers.rows(r, k, shift));
#pragma unroll
        for (int c = 0; c < kCols; ++c) sums[r][c] += from_a * from_b[c];
      }
    }
  }
};

// One warp on tensor cores, in steps of 16 x 8 x 16.
template <class T, int kM, int kN>
struct MmaUnit {
  static constexpr int kRows = kM / 8, kCols = kN / 4;

  UnitPlace m, n;
  float sums[kRows][kCols] = {};

  __device__ int row(int r) const { return m.index * kM + r * 8 + threadIdx.x % 32 / 4; }
  __device__ int col(int c) const { return n.index * kN + c / 2 * 8 + threadIdx.x % 4 * 2 + c % 2; }

  struct Readers {
    OperandReader<uint16_t, kM / 8> rows;
    OperandReader<uint16_t, kN / 8> cols;
  };

  __device__ Readers readers_of(const SharedMatrix& a, const SharedMatrix& b) const {
    return {{a, row(0), 8, m.extent},
            {b.transposed(), int(n.index * kN + threadIdx.x % 32 / 4), 8, n.extent}};
  }

  __device__ __forceinline__ void accumulate(const Readers& readers, int shift, int k_extent,
                                             int group, int groups) {
    int k = group * 16;
#pragma unroll 1
    for (; k + 16 <= k_extent; k += groups * 16) step<false>(readers, shift, k, k_extent);
    if (k < k_extent) step<true>(readers, shift, k, k_extent);
  }

 private:
  using Mma =
      cutlass::arch::Mma<cutlass::gemm::GemmShape<16, 8, 16>, 32, CutlassElement<T>,
                         cutlass::layout::RowMajor, CutlassElement<T>, cutlass::layout::ColumnMajor,
                         float, cutlass::layout::RowMajor, cutlass::arch::OpMultiplyAdd>;

  template <bool kLast>
  __device__ __forceinline__ void step(const Readers& readers, int shift, int first, int k_extent) {
    const auto& [rows, cols] = readers;
    const auto pair = [&](const auto& from, int i, int half) {
      const int k = first + half * 8 + threadIdx.x % 4 * 2;
      // Past K, the last value is read again and masked, which needs no branch.
      const auto inside = [&](int index) { return kLast ? min(index, k_extent - 1) : index; };
      const uint32_t mask = !kLast || k + 1 < k_extent ? ~0u : k < k_extent ? 0xffff : 0;
      return __byte_perm(from(i, inside(k), shift), from(i, inside(k + 1), shift), 0x5410) & mask;
    };
    uint2 from_b[kN / 8];
#pragma unroll
    for (int j = 0; j < kN / 8; ++j) from_b[j] = {pair(cols, j, 0), pair(cols, j, 1)};
#pragma unroll
    for (int r = 0; r < kRows; r += 2) {
      const uint4 from_a{pair(rows, r, 0), pair(rows, r + 1, 0), pair(rows, r, 1),
                         pair(rows, r + 1, 1)};
#pragma unroll
      for (int j = 0; j < kN / 8; ++j) {
        typename Mma::FragmentC own;
#pragma unroll
        for (int i = 0; i < 4; ++i) own[i] = sums[r + i / 2][2 * j + i % 2];
        Mma()(own, reinterpret_cast<const typename Mma::FragmentA&>(from_a),
              reinterpret_cast<const typename Mma::FragmentB&>(from_b[j]), own);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[r + i / 2][2 * j + i % 2] = own[i];
      }
    }
  }
};

template <class Row>
using UnitOf =
    std::conditional_t<(Row::kTileK > 1), MmaUnit<typename Row::Element, Row::kTileM, Row::kTileN>,
                       SimtUnit<typename Row::Element, Row::kTileM, Row::kTileN>>;

template <class Row>
constexpr int kLanesOf = lanes_per_unit({Row::kTileM, Row::kTileN, Row::kTileK});

template <class Unit, class Visit>
__device__ __forceinline__ void for_each_place(Unit& unit, Visit visit) {
#pragma unroll
  for (int r = 0; r < Unit::kRows; ++r) {
#pragma unroll
    for (int c = 0; c < Unit::kCols; ++c) {
      const int row = unit.row(r), col = unit.col(c);
      visit(row, col, unit.sums[r][c], row < unit.m.extent && col < unit.n.extent);
    }
  }
}

// Visits the sums of a unit that are inside the matrix.
template <class Unit, class Visit>
__device__ __forceinline__ void for_each_sum(Unit& unit, Visit visit) {
  for_each_place(unit, [&](int row, int col, auto& sum, bool inside) {
    if (inside) visit(row, col, sum);
  });
}

}  // namespace cutlass_ops
