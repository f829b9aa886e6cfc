// The vocabulary that selection and the kernels share.
#pragma once

#include <cstdint>

#include "core/dtypes.h"

namespace cutlass_ops {

// `either` needs contiguous rows or contiguous columns; `any` takes any strides.
enum class Layout { row, col, either, any };

enum class Grouped { no, in_m, in_k };

// The sums that a call asks for: those of `batch` products of m x k by k x n. If they are grouped,
// offsets on the device give each its own part of M or of K, and they share what lies along it.
struct Domain {
  int64_t batch = 1, m = 0, n = 0, k = 0;
  Grouped grouped = Grouped::no;

  constexpr bool is_grouped() const { return grouped != Grouped::no; }
};

enum class Activation { none, relu, gelu, gelu_tanh, silu };

// What becomes of the sums, with f as the activation. A prime marks the second of a pair.
struct Epilogue {
  enum class Op {
    linear,              // d = alpha * sum + beta * c
    activate,            // d = f(sum + c)
    backpropagate,       // d = sum * df(c)
    gate,                // d = f(sum) * sum', where sum' is of a and b'
    backpropagate_gate,  // d = sum * df(c) * c', and d' = sum * f(c)
    exponentiate         // d = exp(sum + c), as Softmax has it
  };
  Op op = Op::linear;
  Activation activation = Activation::none;
  bool keeps_inputs = false;  // whether `activate` also stores sum + c, and `gate` both sums

  // Then c is not added, but holds the inputs of the forward call.
  constexpr bool is_backward() const {
    return op == Op::backpropagate || op == Op::backpropagate_gate;
  }
  // Whether the ordinary rows of the menu can fuse it. The others need a variant.
  constexpr bool is_activation() const { return op == Op::activate || op == Op::backpropagate; }
  // Whether the caller pads the rows of c and d to whole vectors.
  constexpr bool is_padded() const { return op == Op::exponentiate; }
  constexpr bool is_gate() const { return op == Op::gate || op == Op::backpropagate_gate; }
  constexpr int products() const { return op == Op::gate ? 2 : 1; }
  constexpr int further_outputs() const {
    return op == Op::backpropagate_gate ? 1 : keeps_inputs * products();
  }
};

// The side of a block of 8-bit values that share a scale, and how much of K FP8 sums at a time.
constexpr int kScaleBlock = 128;
// Whether tiles of this width have a main loop for columns that share their block's scale.
constexpr bool fills_blocks(int width) { return width % (kScaleBlock / 2) == 0; }

// The part of a problem that one block takes.
struct Tile {
  int m = 1, n = 1, k = 1;
  int matrices = 1;

  constexpr bool operator==(const Tile& other) const {
    return m == other.m && n == other.n && k == other.k && matrices == other.matrices;
  }
};

// Blocks along M and N that run side by side and share their loads. Sides are powers of two.
struct Cluster {
  int m = 1, n = 1;

  constexpr int size() const { return m * n; }
};

constexpr int kMaxClusterSide = 4, kMaxClusterSize = 8;
constexpr int kMaxStages = 16;

// The widest global memory access, and the alignment that TMA asks of pointers and strides.
constexpr int kVectorBytes = 16;
constexpr int kCacheLineBytes = 128;

constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }

constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

}  // namespace cutlass_ops
