// The vocabulary that selection and the kernels share.
#pragma once

#include <cstdint>

namespace cutlass_ops {

enum class DType { f16, bf16, f32, f64 };

// `either` needs contiguous rows or contiguous columns; `any` takes any strides.
enum class Layout { row, col, either, any };

enum class Direction { forward, backward };

enum class Activation { none, relu, gelu, gelu_tanh, silu };

// Tiles are visited in bands that are `swizzle` tiles wide; this is the direction of a band.
enum class Raster { along_m, along_n };

// The part of a problem that one block takes.
struct Tile {
  int m = 1, n = 1, k = 1;
  int matrices = 1;
};

// Blocks along M and N that run side by side and share their loads. Sides are powers of two.
struct Cluster {
  int m = 1, n = 1;

  constexpr int size() const { return m * n; }
};

constexpr int kMaxClusterSide = 4, kMaxClusterSize = 8;

// The widest global memory access, and the alignment that TMA asks of pointers and strides.
constexpr int kVectorBytes = 16;

constexpr int size_of(DType dtype) { return dtype == DType::f64 ? 8 : dtype == DType::f32 ? 4 : 2; }

constexpr DType accumulator_of(DType dtype) { return dtype == DType::f64 ? dtype : DType::f32; }

constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }

constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

// The last `tiles` clusters of tiles, whose K steps `clusters` clusters of blocks share.
struct StreamK {
  static constexpr int kWarps = 8;  // that hold a block's sums, each with a flag
  int tiles = 0, clusters = 0;

  constexpr int flag_bytes(int cluster_size) const {
    return round_up(clusters * cluster_size * kWarps * sizeof(uint32_t), 128);
  }
};

}  // namespace cutlass_ops
