// A subtile is 16 rows of 128 bytes of the result: what one warp stages in shared memory at a time.
#pragma once

#include "cute/arch/copy_sm75.hpp"
#include "cute/arch/copy_sm90.hpp"
#include "cutlass_ops/detail/async_copy.cuh"
#include "kernels/common/output.cuh"

namespace cutlass_ops {

constexpr int kSubtileRows = 16;
constexpr int kSubtileRowBytes = 128;
constexpr int kSubtileBytes = kSubtileRows * kSubtileRowBytes;

// Which ways in and out are open to the subtiles of a launch.
struct SubtileAccess {
  bool c_like_d, c_aligned, c_repeats, d_aligned, d_by_columns;
};

inline SubtileAccess access_of(const Output& out) {
  const int vector = kVectorBytes / size_of(out.d.dtype);
  const bool same_type = out.c.data && out.c.dtype == out.d.dtype;
  const bool c_like_d = same_type && out.c.col_stride == 1;
  const bool c_repeats = c_like_d ? out.c.row_stride == 0 : same_type && out.c.col_stride == 0;
  return {c_like_d, c_like_d && rows_aligned(out.c, vector), c_repeats, rows_aligned(out.d, vector),
          rows_aligned(transposed(out.d), vector)};
}

// The compiler cannot hoist what is computed from this out of a loop.
__device__ inline int fresh_lane() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

template <class Out>
struct Subtile {
  static constexpr int kCols = kSubtileRowBytes / sizeof(Out);
  static constexpr int kVector = kVectorBytes / sizeof(Out);
  using Sums = Vector<float, 8>;

  char* staging;
  int matrix, row, col;
  int rows, cols;  // how many are inside both the tile and the result
  int lane;

  __device__ bool empty() const { return rows <= 0 || cols <= 0; }

  // TMA's 128-byte swizzle, which also keeps stmatrix free of bank conflicts.
  __device__ Out* at(int r, int c) const {
    return reinterpret_cast<Out*>(staging + r * kSubtileRowBytes +
                                  ((c * int(sizeof(Out))) ^ (r % 8 * kVectorBytes)));
  }

  __device__ bool is_whole_vectors(bool aligned) const { return aligned && cols % kVector == 0; }

  // From any c, which holds T or float. `room` columns exist from `col` on.
  template <class T, int kUnroll>
  __device__ __forceinline__ void fetch(const View& c, const SubtileAccess& access,
                                        int room) const {
    if (is_whole_vectors(access.c_aligned)) {
      fetch_async(c);
    } else if (access.c_repeats) {
      afresh().fetch_repeated(c);
    } else if (access.c_like_d) {
      afresh().template fetch_rows<kUnroll>(c, room);
    } else if (sizeof(Out) > sizeof(T) && holds_wide<T>(c)) {
      afresh().template fetch_elements<Out>(c);
    } else {
      afresh().template fetch_elements<T>(c);
    }
  }

  // To any d.
  template <int kUnroll>
  __device__ __forceinline__ void store(const View& d, const SubtileAccess& access) const {
    if (is_whole_vectors(access.d_aligned)) {
      store_vectors(d);
    } else if (d.col_stride == 1) {
      afresh().template store_rows<kUnroll>(d);
    } else if (access.d_by_columns && rows == kSubtileRows) {
      afresh().store_columns(d);
    } else {
      afresh().store_elements(d);
    }
  }

  // To a view whose rows are aligned, if `cols` is whole vectors.
  __device__ void store_vectors(const View& view) const {
    for_each_vector(view, [](Out* staged, Out* global) {
      *reinterpret_cast<uint4*>(global) = *reinterpret_cast<uint4*>(staged);
    });
  }

  // Starts copying from a view of Out whose rows are aligned, if `cols` is whole vectors.
  __device__ void fetch_async(const View& view) const {
    for_each_vector(view, [](Out* staged, Out* global) { detail::copy_vector(staged, global); });
  }

  // From a view of Out that has one contiguous row, or one value for each row.
  __device__ void fetch_repeated(const View& view) const {
    constexpr int kCount = 4 / sizeof(Out);
    const int c = lane * kCount, next = (c + 1 < cols) * view.col_stride;
    const Out* source = address_of<Out>(view, matrix, row, col + c);
    if (c >= cols) return;
    Vector<Out, kCount> word;
#pragma unroll 2
    for (int r = 0; r < rows; ++r, source += view.row_stride) {
      if (r == 0 || view.row_stride != 0) {
#pragma unroll
        for (int e = 0; e < kCount; ++e) word.values[e] = source[e * next];
      }
      *reinterpret_cast<Vector<Out, kCount>*>(at(r, c)) = word;
    }
  }

  // From a view of Out with contiguous rows, at any alignment. `room` columns exist from `col` on.
  template <int kUnroll>
  __device__ void fetch_rows(const View& view, int room) const {
    const int c = lane % 8 * kVector;
    const Out* source = address_of<Out>(view, matrix, row + lane / 8, col + c);
    if (c >= cols) return;
    // The two aligned vectors that hold a lane's elements may reach past the end of a row.
    if (c + 2 * kVector > room) {
#pragma unroll 1
      for (int r = lane / 8; r < rows; r += 4, source += 4 * view.row_stride) {
#pragma unroll
        for (int e = 0; e < kVector; ++e) at(r, c)[e] = source[min(e, cols - c - 1)];
      }
      return;
    }
#pragma unroll kUnroll
    for (int i = 0; i < kSubtileRows; i += 4) {
      const int r = min(lane / 8 + i, rows - 1);
      const auto address = reinterpret_cast<uintptr_t>(source + (r - lane / 8) * view.row_stride);
      const auto* aligned = reinterpret_cast<const uint4*>(address - address % kVectorBytes);
      vector_at(lane / 8 + i, c) =
          shifted(__ldcg(aligned), __ldcg(aligned + 1), address % kVectorBytes);
    }
  }

  // To a view with contiguous rows, at any alignment: aligned vectors, and elements at both ends.
  template <int kUnroll>
  __device__ void store_rows(const View& view) const {
    const int slot = lane % 8;
    Out* target = address_of<Out>(view, matrix, row + lane / 8, col);
#pragma unroll kUnroll
    for (int i = 0; i < kSubtileRows; i += 4, target += 4 * view.row_stride) {
      const int r = lane / 8 + i, width = r < rows ? cols : 0;
      const int head_bytes = -uint32_t(reinterpret_cast<uintptr_t>(target)) % kVectorBytes;
      const int head = min(head_bytes / int(sizeof(Out)), width), c = head + slot * kVector;
      const uint4 vector =
          shifted(vector_at(r, slot * kVector), vector_at(r, (slot + 1) % 8 * kVector), head_bytes);
      const int tail = width - (width - head) % kVector + slot;
      const Out first = *at(r, slot), last = *at(r, tail % kCols);
      store_whole(target + c, vector, c + kVector <= width);
      if (slot < head) target[slot] = first;
      if (tail < width) target[tail] = last;
    }
  }

  // To a view with aligned columns, from a subtile that has all its rows.
  __device__ void store_columns(const View& view) const {
    constexpr int kDown = kSubtileRows / kVector;
    // For 16-bit values, this is the column that a transposing ldmatrix hands the lane.
    const int r = lane % kDown * kVector,
              first = lane / 4 + (sizeof(Out) == 2 ? lane / 2 % 2 * 8 : 0);
    Out* target = address_of<Out>(view, matrix, row + r, col + first);
#pragma unroll 2
    for (int c = 0; c < cols; c += 32 / kDown, target += 32 / kDown * view.col_stride) {
      uint4 column;
      if constexpr (sizeof(Out) == 2) {
        const Out* source = at(lane / 2 % 2 * 8 + lane / 8 * 2 + lane % 2, c + lane / 4 % 2 * 8);
        cute::SM75_U16x8_LDSM_T::copy(*reinterpret_cast<const cute::uint128_t*>(source), column.x,
                                      column.y, column.z, column.w);
      } else {
        const auto word = [&](int e) { return __float_as_uint(*at(r + e, c + first)); };
        column = {word(0), word(1), word(2), word(3)};
      }
      if (c + first < cols) *reinterpret_cast<uint4*>(target) = column;
    }
  }

  template <class In>
  __device__ void fetch_elements(const View& view) const {
    copy_elements<In>(
        view, [](Out*, In* global) { return __ldcg(global); },
        [](Out* staged, In*, In value) { *staged = Out(value); });
  }

  __device__ void store_elements(const View& view) const {
    copy_elements<Out>(
        view, [](Out* staged, Out*) { return *staged; },
        [](Out*, Out* global, Out value) { *global = value; });
  }

  // A group is 16 columns, of which each lane has eight values in wgmma's accumulator layout.
  __device__ Sums read_group(int group) const {
    Sums values;
    if constexpr (sizeof(Out) == 2) {
      uint32_t words[4];
      cute::SM75_U32x4_LDSM_N::copy(matrix_row(group), words[0], words[1], words[2], words[3]);
#pragma unroll
      for (int i = 0; i < 4; ++i) reinterpret_cast<float2*>(&values)[i] = unpack<Out>(words[i]);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) reinterpret_cast<float2*>(&values)[i] = pair(group, i);
    }
    return values;
  }

  __device__ void add_group(int group, float factor, Sums& sums) const {
    const Sums staged = read_group(group);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums.values[i] = plus_c(sums.values[i], factor, staged.values[i]);
  }

  __device__ void write_group(int group, const Sums& sums) const {
    const auto* pairs = reinterpret_cast<const float2*>(&sums);
    if constexpr (sizeof(Out) == 2) {
      write_packed(group, packed(sums.values));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) pair(group, i) = pairs[i];
    }
  }

  __device__ void write_packed(int group, uint4 words) const {
    cute::SM90_U32x4_STSM_N::copy(words.x, words.y, words.z, words.w, matrix_row(group));
  }

  // This is `down` rows into four subtiles that lie one after another. Together they become the
  // transposes of their squares of kCols rows.
  __device__ void write_transposed(int down, int group, const Sums& sums) const {
    const int r = group * 16 - down % kCols, c = down % kCols;
    if constexpr (sizeof(Out) == 2) {
      const uint4 words = packed(sums.values);
      Out* const target = at(lane % 8, c + lane / 8 % 2 * 8) + (r + lane / 16 * 8) * kCols;
      cute::SM90_U16x8_STSM_T::copy(words.x, words.y, words.z, words.w,
                                    *reinterpret_cast<cute::uint128_t*>(target));
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        at(lane % 4 * 2 + i % 2, c + lane / 4 + i / 2 % 2 * 8)[(r + i / 4 * 8) * kCols] =
            sums.values[i];
      }
    }
  }

  __device__ static uint4 packed(const float* group) {
    return {pack<Out>(group[0], group[1]), pack<Out>(group[2], group[3]),
            pack<Out>(group[4], group[5]), pack<Out>(group[6], group[7])};
  }

 private:
  // For the rare paths, whose addresses would be hoisted out of the loop over tiles and spilled.
  __device__ Subtile afresh() const {
    Subtile subtile = *this;
    subtile.lane = fresh_lane();
    return subtile;
  }

  template <class Copy>
  __device__ __forceinline__ void for_each_vector(const View& view, Copy copy) const {
    const int r = lane / 8, c = lane % 8 * kVector;
    Out* global = address_of<Out>(view, matrix, row + r, col + c);
#pragma unroll
    for (int i = 0; i < kSubtileRows; i += 4, global += 4 * view.row_stride) {
      if (r + i < rows && c < cols) copy(at(r + i, c), global);
    }
  }

  __device__ uint4& vector_at(int r, int c) const { return *reinterpret_cast<uint4*>(at(r, c)); }

  // From C++, the compiler stores the words of a shifted vector one by one, behind a branch.
  __device__ static void store_whole(Out* target, uint4 vector, int is_inside) {
    asm volatile("{.reg .pred p; setp.ne.s32 p, %5, 0; @p st.global.v4.u32 [%0], {%1, %2, %3, %4};}"
                 :
                 : "l"(target), "r"(vector.x), "r"(vector.y), "r"(vector.z), "r"(vector.w),
                   "r"(is_inside));
  }

  // The 16 bytes that start `bytes` into `low` and run on into `high`.
  __device__ static uint4 shifted(uint4 low, uint4 high, int bytes) {
    uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 6; ++i) words[i] = bytes & 8 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) words[i] = bytes & 4 ? words[i + 1] : words[i];
    if constexpr (sizeof(Out) == 2) {
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], bytes * 8);
    }
    return {words[0], words[1], words[2], words[3]};
  }

  __device__ cute::uint128_t& matrix_row(int group) const {
    return *reinterpret_cast<cute::uint128_t*>(at(lane % 16, group * 16 + lane / 16 * 8));
  }

  __device__ float2& pair(int group, int i) const {
    return *reinterpret_cast<float2*>(
        at(lane / 4 + i % 2 * 8, group * 16 + i / 2 * 8 + lane % 4 * 2));
  }

  // Neighbouring lanes follow the view's contiguous direction. Reads go in fours to share their
  // latency; more would spill, since the accumulators leave few registers.
  template <class Global, class Read, class Write>
  __device__ void copy_elements(const View& view, Read read, Write write) const {
    const bool down = view.row_stride == 1 && view.col_stride != 1;
    const int step_r = down ? 0 : 1, step_c = down ? 2 : 0;
    const int64_t step = down ? 2 * view.col_stride : view.row_stride;
#pragma unroll 1
    for (int left = 0; left < cols; left += 32) {
      int r = down ? lane % 16 : 0, c = left + (down ? lane / 16 : lane);
      int count = r >= rows || c >= cols ? 0 : down ? min(16, (cols - c + 1) / 2) : rows;
      Global* global = address_of<Global>(view, matrix, row + r, col + c);
#pragma unroll 1
      for (; count > 0; count -= 4, r += 4 * step_r, c += 4 * step_c, global += 4 * step) {
        Global values[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (i < count) values[i] = read(at(r + i * step_r, c + i * step_c), global + i * step);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (i < count) write(at(r + i * step_r, c + i * step_c), global + i * step, values[i]);
        }
      }
    }
  }
};

}  // namespace cutlass_ops
