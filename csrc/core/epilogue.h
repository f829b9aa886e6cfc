// What becomes of a product's accumulators. csrc/menu/epilogues.py has the table, and explains it.
#pragma once

#include <vector>

namespace cutlass_ops {

enum class Activation { none, relu, gelu, gelu_tanh, silu, tanh };

enum class Field { element, column, row, index, saved, row_sum, tile };

constexpr int kMaxFields = 6;  // of inputs, of outputs and of scalars
// A row sum is first taken over each run of so many columns.
constexpr int kSummedColumns = 64;

struct EpilogueSpec {
  struct Named {
    const char* name;
    Field kind;
  };

  const char* name;
  std::vector<Named> inputs, outputs;
  std::vector<Activation> activations;
  int scalars, accumulators, unfused_passes;
  bool has_bias, takes_groups, pads_rows;
};

const std::vector<EpilogueSpec>& epilogue_specs();

// As a call has it.
struct Epilogue {
  int index = 0;  // in the table
  Activation activation = Activation::none;
  bool saves = false;  // whether the outputs that only a backward pass needs are stored

  bool is_linear() const { return index == 0; }
  const EpilogueSpec& spec() const { return epilogue_specs()[index]; }
  int accumulators() const { return is_linear() ? 1 : spec().accumulators; }
};

}  // namespace cutlass_ops
