// What every launcher receives and returns. Launchers never allocate, synchronize or exit.
#pragma once

#include <cuda_runtime_api.h>

#include "core/staging.h"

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

// An activation in the epilogue of a kernel that fuses. A layer's weight is a column-major b
// going forward and a row-major one going backward, which decides the direction. Forward, c is a
// bias and d = f(sum + c). Backward, c holds the activation's inputs and d = sum * f'(c).
struct Fusion {
  Activation activation = Activation::none;
  void* inputs = nullptr;  // if not null, receives sum + c, laid out like d
};

struct Launch {
  int64_t batch, m, n, k;
  View a, b;
  // Slice s of matrix i covers slice_k values of K and goes to matrix i * slices + s of `out`.
  int slices;
  int64_t slice_k;
  Output out;
  Tile tile;
  Cluster cluster;
  int resident_clusters;  // how many the GPU holds at once
  Raster raster;
  int swizzle;
  bool streams_result;
  Staging staging;
  StreamK stream_k;
  void* scratch;  // for stream-K: zeroed flags, then partial sums
  int device, sm_count;
  cudaStream_t stream;
  Fusion fusion;
};

using Launcher = cudaError_t (*)(const Launch&);

inline View transposed(const View& view) {
  return {view.data, view.col_stride, view.row_stride, view.batch_stride, view.dtype};
}

// Whether every row of `view` is contiguous and starts on a multiple of `elements`.
inline bool rows_aligned(const View& view, int elements) {
  return view.col_stride == 1 && view.row_stride % elements == 0 &&
         view.batch_stride % elements == 0 &&
         reinterpret_cast<uintptr_t>(view.data) % (elements * size_of(view.dtype)) == 0;
}

}  // namespace cutlass_ops
