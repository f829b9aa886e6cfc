// What one block computes, in the kernels whose threads copy their own operands.
#pragma once

#include "cutlass_ops/detail/operand.cuh"
#include "kernels/common/output.cuh"
#include "kernels/common/tile_order.cuh"

namespace cutlass_ops {

struct TiledProblem {
  TiledProblem(const Launch& launch, Layout layout_a, Layout layout_b)
      : a(launch.a),
        b(launch.b),
        out(launch.out),
        order(launch, launch.tile.m, launch.tile.n),
        m(launch.m),
        n(launch.n),
        k(launch.k),
        slices(launch.slices),
        slice_k(launch.slice_k),
        a_aligned(aligned(a, layout_a)),
        b_aligned(aligned(b, layout_b)),
        a_cached(suits_l1(a, launch.batch, m, k)),
        b_cached(suits_l1(b, launch.batch, k, n)) {}

  View a, b;
  Output out;
  TileOrder order;
  int m, n, k, slices, slice_k;
  bool a_aligned, b_aligned, a_cached, b_cached;

 private:
  static bool aligned(const View& view, Layout layout) {
    return rows_aligned(layout == Layout::row ? view : transposed(view),
                        kVectorBytes / size_of(view.dtype));
  }
};

template <class Row, bool kForDmma = false>
struct BlockWork {
  using T = typename Row::Element;
  static constexpr bool kHasSmallTiles = Row::kBlocksPerSm >= 4;
  // The largest tiles gain nothing by L1, and lose up to 5% by the code for it.
  static constexpr bool kMayCache = Row::kBlocksPerSm > 2;
  using A = detail::Operand<T, Row::kTileM, Row::kTileK, Row::kLayoutA == Layout::row,
                            Row::kThreads, kForDmma, kHasSmallTiles>;
  using B = detail::Operand<T, Row::kTileN, Row::kTileK, Row::kLayoutB == Layout::col,
                            Row::kThreads, kForDmma, kHasSmallTiles>;

  const TiledProblem& p;
  const TileIndex tile = p.order[blockIdx.x];
  const int matrix = tile.matrix / p.slices, start = (tile.matrix - matrix * p.slices) * p.slice_k;
  const int top = tile.m * Row::kTileM, left = tile.n * Row::kTileN;
  const int k_extent = min(p.slice_k, p.k - start);
  A a{address_of<T>(p.a, matrix, top - rows_before(), start),
      A::kMajorK ? p.a.row_stride : p.a.col_stride,
      p.m - top + rows_before(),
      Row::kAlignment > 1 || p.a_aligned,
      int(threadIdx.x),
      kMayCache && p.a_cached};
  B b{address_of<T>(p.b, matrix, start, left - cols_before()),
      B::kMajorK ? p.b.col_stride : p.b.row_stride,
      p.n - left + cols_before(),
      Row::kAlignment > 1 || p.b_aligned,
      int(threadIdx.x),
      kMayCache && p.b_cached};

  // Copies that check their bounds are slow, and a wave waits for its slowest tile. So one that
  // would pass the matrix's end starts sooner, and drops the sums that its neighbour has too.
  __device__ int rows_before() const { return overlap<A>(p.m, top); }
  __device__ int cols_before() const { return overlap<B>(p.n, left); }

  template <class Operand>
  __device__ static int overlap(int extent, int first) {
    const bool stays_aligned = Operand::kMajorK || extent % (kVectorBytes / sizeof(T)) == 0;
    const bool moves = kForDmma && extent >= Operand::kExtent && stays_aligned;
    return moves ? max(0, Operand::kExtent - (extent - first)) : 0;
  }
};

}  // namespace cutlass_ops
