// Moves a part of a batch of matrices between global memory and its Image in shared memory.
#pragma once

#include "cutlass/fast_math.h"
#include "kernels/async_copy.cuh"
#include "kernels/output.cuh"

namespace cutlass_ops {

// What is the same for every block.
struct PanelLayout {
  PanelLayout(const View& view, const Image& image)
      : view(view),
        image(image),
        line_stride((image.by_column ? view.col_stride : view.row_stride) * size_of(view.dtype)),
        batch_stride(view.batch_stride * size_of(view.dtype)),
        size(size_of(view.dtype)),
        row_pitch(image.by_column ? size : image.line_pitch),
        col_pitch(image.by_column ? image.line_pitch : size),
        vectors_per_run(image.vectors_per_run),
        runs_per_matrix(image.runs_per_matrix) {}

  View view;
  Image image;
  int64_t line_stride, batch_stride;  // these and the pitches are in bytes
  int size, row_pitch, col_pitch;
  cutlass::FastDivmod vectors_per_run, runs_per_matrix;
};

// One matrix in shared memory. Pitches are in bytes.
struct SharedMatrix {
  char* data;
  int row_pitch, col_pitch;

  __device__ SharedMatrix transposed() const { return {data, col_pitch, row_pitch}; }
};

class Panel {
 public:
  __device__ Panel(const PanelLayout& layout, char* image, int64_t matrix, int64_t row, int64_t col)
      : layout_(layout),
        global_(static_cast<char*>(layout.view.data) +
                offset_of(layout.view, matrix, row, col) * layout.size),
        shared_(image + misalignment(global_)) {}

  __device__ SharedMatrix operator[](int matrix) const {
    return {shared_ + matrix * layout_.image.matrix_pitch, layout_.row_pitch, layout_.col_pitch};
  }

  // The first vector of a run may take in bytes before it, which nothing uses.
  template <int kThreads>
  __device__ void load_async(int matrices, int rows, int cols) const {
    for_each_vector<kThreads>(matrices, rows, cols, [](char* shared, char* global, int, int end) {
      copy_vector(shared, global, end);
    });
  }

  template <int kThreads>
  __device__ void store(int matrices, int rows, int cols) const {
    for_each_vector<kThreads>(matrices, rows, cols, [](char* shared, char* global, int begin, int end) {
      if (end - begin == kVectorBytes) {
        *reinterpret_cast<uint4*>(global) = *reinterpret_cast<uint4*>(shared);
        return;
      }
#pragma unroll
      for (int byte = 0; byte < kVectorBytes; byte += 2) {
        if (byte >= begin && byte < end) {
          *reinterpret_cast<uint16_t*>(global + byte) = *reinterpret_cast<uint16_t*>(shared + byte);
        }
      }
    });
  }

 private:
  __device__ static int misalignment(const char* address) {
    return reinterpret_cast<uintptr_t>(address) % kVectorBytes;
  }

  // Visits each aligned vector that holds some of the panel, with the range of bytes that do.
  template <int kThreads, class Visit>
  __device__ __forceinline__ void for_each_vector(int matrices, int rows, int cols,
                                                  Visit visit) const {
    const Image& image = layout_.image;
    const int lines = image.by_column ? cols : rows;
    const int run_bytes = (image.by_column ? rows : cols) * layout_.size +
                          (image.lines_join ? (lines - 1) * image.line_pitch : 0) +
                          (image.matrices_join ? (matrices - 1) * image.matrix_pitch : 0);
    const int vectors = min(image.runs, matrices * image.runs_per_matrix) * image.vectors_per_run;
#pragma unroll 2
    for (int index = threadIdx.x; index < vectors; index += kThreads) {
      int run, vector, matrix, line;
      layout_.vectors_per_run(run, vector, index);
      layout_.runs_per_matrix(matrix, line, run);
      char* const start = global_ + matrix * layout_.batch_stride + line * layout_.line_stride;
      const int offset = vector * kVectorBytes - misalignment(start);
      if (line < lines && offset < run_bytes) {
        visit(shared_ + matrix * image.matrix_pitch + line * image.line_pitch + offset,
              start + offset, max(-offset, 0), min(run_bytes - offset, kVectorBytes));
      }
    }
  }

  const PanelLayout& layout_;
  char *global_, *shared_;
};

}  // namespace cutlass_ops
