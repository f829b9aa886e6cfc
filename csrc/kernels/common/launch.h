// What every launcher receives and returns. Launchers never allocate, synchronize or exit.
#pragma once

#include <cuda_runtime_api.h>

#include "core/epilogue.h"
#include "core/schedule.h"
#include "kernels/common/extras.h"

namespace cutlass_ops {

// A batch of matrices in device memory. Strides are in elements.
struct View {
  void* data = nullptr;
  int64_t row_stride = 0, col_stride = 0, batch_stride = 0;
  DType dtype = DType::f32;
};

// Where sums go: d = alpha * sum + beta * c. A null c is not read.
struct Output {
  View d, c;
  double alpha = 1, beta = 0;
};

// The segments, and the fields of the epilogue in the order of its entry. A row sum's view is of
// its partial sums. It has a row for each run of columns, and a tile's output one for each tile
// along N.
struct Fused {
  View a[kMaxSegments], b[kMaxSegments];  // the first of each is the Launch's own
  View low_rank[2];                       // that term's a and b
  View inputs[kMaxFields], outputs[kMaxFields];
  float scalars[kMaxFields];
};

// A problem, its plan and its memory. K counts the zeros that pad it. No kernel may take it as an
// argument: nvcc 13.0 gives its second base another offset on the device than on the host.
struct Launch : Domain, Schedule {
  Epilogue epilogue;
  Segments segments;
  View a, b;
  Output out;
  Extras extras;
  int64_t unpadded_k = 0;            // without a low-rank term's
  void* scratch = nullptr;           // stream-K's zeroed flags and partial sums, or groups' edges
  uint32_t* tile_counter = nullptr;  // at zero, if tiles are to be drawn
  int device = 0;
  cudaStream_t stream = nullptr;
};

using Launcher = cudaError_t (*)(const Launch&);

inline bool has_block_scales(const Launch& launch) {
  return launch.extras.a_scales.k_stride || launch.extras.b_scales.k_stride;
}

inline View transposed(const View& view) {
  return {view.data, view.col_stride, view.row_stride, view.batch_stride, view.dtype};
}

// Whether every row of `view` is contiguous and starts on a multiple of `elements`.
inline bool rows_aligned(const View& view, int elements) {
  return view.col_stride == 1 && view.row_stride % elements == 0 &&
         view.batch_stride % elements == 0 &&
         reinterpret_cast<uintptr_t>(view.data) % (elements * size_of(view.dtype)) == 0;
}

// Whether an operand is one matrix, so small that each SM may keep it for all of its blocks.
inline bool suits_l1(const View& view, int64_t batch, int64_t rows, int64_t cols) {
  constexpr int kMostBytes = 32 << 10;
  return (batch == 1 || view.batch_stride == 0) && rows * cols <= kMostBytes / size_of(view.dtype);
}

}  // namespace cutlass_ops
