// Moves a part of a batch of matrices between global memory and its SmemLayout in shared memory.
#pragma once

#include <algorithm>

#include "cutlass_ops/detail/async_copy.cuh"
#include "kernels/common/output.cuh"

namespace cutlass_ops {

// Divides with one multiplication and no branch, while number times divisor is under 2^32.
struct SmallDivisor {
  SmallDivisor(int value) : value(value), inverse(UINT32_MAX / std::max(value, 1)) {}

  __device__ void divide(int number, int& quotient, int& remainder) const {
    quotient = __umulhi(number + 1, inverse);
    remainder = number - quotient * value;
  }

  int value;
  uint32_t inverse;
};

// An aligned vector of global memory, its place in shared memory, and the bytes of it that matter.
struct Piece {
  char *shared, *global;
  int begin, end;
};

// What is the same for every block.
struct PanelLayout {
  PanelLayout(const View& view, const SmemLayout& smem, int64_t batch, int64_t rows, int64_t cols)
      : view(view),
        smem(smem),
        end(static_cast<char*>(view.data) +
            (offset_of(view, batch - 1, rows - 1, cols - 1) + 1) * size_of(view.dtype)),
        ld((smem.by_column ? view.col_stride : view.row_stride) * size_of(view.dtype)),
        batch_stride(view.batch_stride * size_of(view.dtype)),
        size(size_of(view.dtype)),
        row_pitch(smem.by_column ? size : smem.row_pitch),
        col_pitch(smem.by_column ? smem.row_pitch : size),
        vectors_per_run(smem.vectors_per_run),
        runs_per_matrix(smem.runs_per_matrix),
        cached(suits_l1(view, batch, rows, cols)) {}

  bool ends_inside_a_vector() const { return reinterpret_cast<uintptr_t>(end) % kVectorBytes; }

  View view;
  SmemLayout smem;
  const char* end;           // of the whole operand
  int64_t ld, batch_stride;  // these and the pitches are in bytes
  int size, row_pitch, col_pitch;
  SmallDivisor vectors_per_run, runs_per_matrix;
  bool cached;
};

// One matrix in shared memory. Pitches are in bytes.
struct SharedMatrix {
  char* data;
  int row_pitch, col_pitch;

  __device__ SharedMatrix transposed() const { return {data, col_pitch, row_pitch}; }
};

class Panel {
 public:
  struct Extent {
    int matrices, rows, cols;
  };

  __device__ Panel(const PanelLayout& layout, char* shared, int64_t matrix, int64_t row,
                   int64_t col)
      : layout_(layout),
        global_(static_cast<char*>(layout.view.data) +
                offset_of(layout.view, matrix, row, col) * layout.size),
        shared_(shared + misalignment(global_)) {}

  __device__ SharedMatrix operator[](int matrix) const {
    return {shared_ + matrix * layout_.smem.matrix_pitch, layout_.row_pitch, layout_.col_pitch};
  }

  // The first vector of a run may take in bytes before it, which nothing uses.
  template <int kThreads>
  __device__ void load_async(const Extent& extent) const {
    for_each_piece<kThreads>(extent, [&](const Piece& piece) {
      if (piece.global + kVectorBytes > layout_.end) return load_last_vector(piece);
      detail::copy_vector(piece.shared, piece.global, piece.end, layout_.cached);
    });
  }

  template <int kThreads>
  __device__ void store(const Extent& extent) const {
    for_each_piece<kThreads>(extent, [](const Piece& piece) {
      if (piece.end - piece.begin == kVectorBytes) {
        *reinterpret_cast<uint4*>(piece.global) = *reinterpret_cast<uint4*>(piece.shared);
        return;
      }
#pragma unroll 1
      for (int byte = piece.begin; byte < piece.end; byte += 2) {
        *reinterpret_cast<uint16_t*>(piece.global + byte) =
            *reinterpret_cast<uint16_t*>(piece.shared + byte);
      }
    });
  }

  // A piece that is outside the extent ends at 0 or before.
  __device__ Piece piece_at(const Extent& extent, int index) const {
    const SmemLayout& smem = layout_.smem;
    int run, vector, matrix, row;
    layout_.vectors_per_run.divide(index, run, vector);
    layout_.runs_per_matrix.divide(run, matrix, row);
    return piece_of_run(shared_ + matrix * smem.matrix_pitch + row * smem.row_pitch,
                        global_ + matrix * layout_.batch_stride + row * layout_.ld,
                        row < stored_rows(extent) ? run_bytes(extent) : -kVectorBytes, vector);
  }

 private:
  // By words, so as not to name a byte past the operand.
  __device__ static void load_last_vector(const Piece& piece) {
    auto* const words = reinterpret_cast<float*>(piece.shared);
#pragma unroll 1
    for (int i = 0; i < piece.end / 4; ++i) {
      detail::copy_element(words + i, reinterpret_cast<const float*>(piece.global) + i, true);
    }
    if (const int last = piece.end - 2; last % 4 == 0) {
      *reinterpret_cast<uint16_t*>(piece.shared + last) =
          *reinterpret_cast<const uint16_t*>(piece.global + last);
    }
  }

  __device__ static int misalignment(const char* address) {
    return reinterpret_cast<uintptr_t>(address) % kVectorBytes;
  }

  __device__ static Piece piece_of_run(char* shared, char* global, int bytes, int vector) {
    const int offset = vector * kVectorBytes - misalignment(global);
    return {shared + offset, global + offset, max(-offset, 0), min(bytes - offset, kVectorBytes)};
  }

  // For a column-major matrix, its columns.
  __device__ int stored_rows(const Extent& extent) const {
    return layout_.smem.by_column ? extent.cols : extent.rows;
  }

  __device__ int run_bytes(const Extent& extent) const {
    const SmemLayout& smem = layout_.smem;
    return (smem.by_column ? extent.rows : extent.cols) * layout_.size +
           (smem.rows_join ? (stored_rows(extent) - 1) * smem.row_pitch : 0) +
           (smem.matrices_join ? (extent.matrices - 1) * smem.matrix_pitch : 0);
  }

  template <int kThreads, class Visit>
  __device__ __forceinline__ void for_each_piece(const Extent& extent, Visit visit) const {
    const SmemLayout& smem = layout_.smem;
    const int runs = min(smem.runs, extent.matrices * smem.runs_per_matrix);
    const auto visit_all = [&](auto piece_at) {
#pragma unroll 1
      for (int index = threadIdx.x; index < runs * smem.vectors_per_run; index += kThreads) {
        if (const Piece piece = piece_at(index); piece.end > 0) visit(piece);
      }
    };
    if (runs == 1) {
      visit_all(
          [&](int index) { return piece_of_run(shared_, global_, run_bytes(extent), index); });
    } else {
      visit_all([&](int index) { return piece_at(extent, index); });
    }
  }

  const PanelLayout& layout_;
  char *global_, *shared_;
};

}  // namespace cutlass_ops
