// Lets a CUTLASS 2.x epilogue write any Output: it rearranges raw sums, and this finishes them.
#pragma once

#include "cutlass/epilogue/threadblock/epilogue.h"
#include "cutlass/epilogue/threadblock/predicated_tile_iterator.h"
#include "kernels/common/output.cuh"

namespace cutlass_ops::cutlass2x {

template <class T, class ThreadMap>
class OutputIterator
    : public cutlass::epilogue::threadblock::PredicatedTileIterator<ThreadMap, Wide<T>> {
  // Only its walk over rows and columns is used.
  using Base = cutlass::epilogue::threadblock::PredicatedTileIterator<ThreadMap, Wide<T>>;

 public:
  struct Params {
    Output out;
    int matrix;
    Vectorized vectorized;
  };

  __device__ OutputIterator(const Params& params, Wide<T>*, cutlass::MatrixCoord extent, int thread,
                            cutlass::MatrixCoord origin, const int*)
      : Base({}, nullptr, extent, thread, origin), params_(params) {}

  __device__ void store(const typename Base::Fragment& fragment) const {
    using Count = typename ThreadMap::Iterations;
    using Delta = typename ThreadMap::Delta;
    constexpr int kRun = ThreadMap::kElementsPerAccess;
#pragma unroll
    for (int i = 0; i < Count::kCluster * Count::kGroup * Count::kRow; ++i) {
      const int row = this->thread_start_row() + i % Count::kRow * Delta::kRow +
                      i / Count::kRow % Count::kGroup * Delta::kGroup +
                      i / (Count::kRow * Count::kGroup) * Delta::kCluster;
      if (row >= this->extent_row()) continue;
#pragma unroll
      for (int j = 0; j < Count::kColumn; ++j) {
        Vector<Wide<T>, kRun> sums;
#pragma unroll
        for (int e = 0; e < kRun; ++e)
          sums.values[e] = fragment[(i * Count::kColumn + j) * kRun + e];
        finish_run<T, kRun>(params_.out, params_.vectorized, params_.matrix, row,
                            this->thread_start_column() + j * Delta::kColumn, this->extent_column(),
                            sums);
      }
    }
  }

 private:
  Params params_;
};

// `Stock` with our iterator, and with its loop rolled to keep code and compile time small.
template <class T, class Stock>
using Epilogue = cutlass::epilogue::threadblock::Epilogue<
    typename Stock::Shape, typename Stock::WarpMmaOperator, Stock::kPartitionsK,
    OutputIterator<T, typename Stock::OutputTileIterator::ThreadMap>,
    typename Stock::AccumulatorFragmentIterator, typename Stock::WarpTileIterator,
    typename Stock::SharedLoadIterator, typename Stock::OutputOp, typename Stock::Padding,
    /*FragmentsPerPartition=*/1, /*IterationsUnroll=*/0>;

}  // namespace cutlass_ops::cutlass2x
