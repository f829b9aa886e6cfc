// What the binding asks of the CPU and of CUDA. Arguments are checked by then.
#pragma once

#include "binding/call/adapters.h"
#include "binding/call/block.h"

namespace cutlass_ops {

namespace cpu {

void check_unforced(const Arguments& arguments);

Tensor gemm(const Arguments& arguments);

}  // namespace cpu

// In a build with no kernels, each of these throws an error that says so.
namespace cuda {

struct Ran {
  Tensor result;
  const Kernel* kernel;
};

// Into a new result of that shape.
Ran gemm(const Arguments& arguments, at::IntArrayRef shape);

// A given `plan` must be one of candidates() for the problem of these very arguments.
Ran gemm_into(const Arguments& arguments, const Tensor& out, const Plan* plan = nullptr);

// Adds a product that has no c to `out`. Returns whether its plan can do that.
bool add_in_place(const Arguments& arguments, const Tensor& out);

// Of a call with a fusion.
struct RanFused {
  const Plan& plan;
  // If the plan is not fused, this has the first accumulator where that is as large as the result
  // and no rows are gathered, and else nothing.
  Tensors outputs;
};

// Into `given` outputs, which begin with the result, and new ones after those.
RanFused fuse_into(const Arguments& arguments, at::TensorList given, const Plan* plan = nullptr,
                   bool discards_result = false);

// A head's first product, with the epilogue `exp` or `exp_statistics` and then as Softmax. Gives
// the rows' values and their factors, or nothing if the plan is not fused. With no `terms` it
// stores none, and wants no gradient.
Tensors exponentiate(const Arguments& arguments, const OptionalTensor& terms,
                     const OptionalTensor& row_grads, float smoothing, float z_loss);

// As Divergence. `form` has the scale and the cap of each head, and beta. Gives the rows' losses
// and entropies.
Tensor diverge(const Tensor& student, const Tensor& teacher, const std::array<float, 5>& form,
               const OptionalTensor& bound, const OptionalTensor& row_grads,
               const OptionalTensor& gradient);

// As RowSums, into a new `target`. With no places, `factors` has one for each row or one for all.
// Returns whether the tensors suit the kernel, which is several times faster than ATen's.
bool sum_rows(const Tensor& source, const OptionalTensor& factors, const OptionalTensor& places,
              const Tensor& target);

// Whether the passes of kernels/passes/block.h are built for that GPU.
bool has_block_passes(int index);

// These four write into the given results, of which the undefined ones are left out.
void norm_forward(const Norm& norm, const Tensor& x, const Tensor& gain, const Tensor& residual,
                  const Tensor& y, const Tensor& stream, bool gives_factors);
void norm_backward(const Norm& norm, const NormGrads& given, const Tensor& dx,
                   const Tensor& dbranch, const Tensor& dgain);
void heads_forward(const Heads& heads, const HeadsTensors& given, at::TensorList results);
void heads_backward(const Heads& heads, const HeadsTensors& given, at::TensorList grads,
                    const Tensor& dx, at::TensorList dgains);

// So do these, of arguments that suit kernels/passes/adapters.h and dequantize.h.
void adapters_forward(const Adapters& adapters, const Tensor& x, at::IntArrayRef starts,
                      const Tensor& t, const Tensor& u);
void adapters_backward(const Adapters& adapters, const AdapterGrads& given,
                       const AdapterResults& found);
void drop_into(const Tensor& x, const Tensor& seed, double probability, int64_t mask,
               const Tensor& result);
void dequantize_into(const Tensor& codes, at::TensorList packing, const Tensor& result);

// A copy of x with zeros in the rows that are ignored.
Tensor without_ignored(const Tensor& x, const Tensor& targets, int64_t ignore_index);

// As TermBalance, of contiguous factors and gradients.
void balance_terms(const Tensor& terms, const Tensor& factors, const Tensor& row_grads,
                   const OptionalTensor& products);

// Its values, its scales, the index of its Blocks, and the row and the column where it starts.
using QuantizedTensors = std::tuple<Tensor, Tensor, int, int64_t, int64_t>;
// The picks, the factors, the gain and its offset.
using Weighting = std::tuple<OptionalTensor, OptionalTensor, OptionalTensor, float>;

// As QuantizeJob, of tensors that suit it. With an activation, the sources are those of a gate.
// Each result is followed by its transpose. Given scales divide the rows evenly among them.
void quantize(const std::vector<Tensor>& sources, const std::optional<std::string>& activation,
              const std::vector<std::optional<QuantizedTensors>>& results,
              const OptionalTensor& given_scales, bool in_rows, const Weighting& weighting);

// As GateJob. `layout` is its index, and `numbers` has its last four.
void apply_gate(const Tensor& preactivations, const OptionalTensor& grad, const Tensor& result,
                const std::string& activation, bool squares, int layout,
                const std::array<float, 4>& numbers, bool cuts_at_a_limit);

// As SlotSort, of contiguous ids, into its offsets, slots, places and tokens. Returns whether the
// kernel takes so many experts.
bool sort_slots(const Tensor& ids, int step, const std::array<Tensor, 4>& results);

// As SlotDots, for contiguous places.
Tensor slot_dots(const Tensor& left, const Tensor& right, const Tensor& places,
                 bool left_is_of_tokens);

const Device& whole_device(int index);

// What the current stream may use of that GPU, which is less in a green context or when SMs are
// reserved.
const Device& current_share(int index);

// For tests.
int free_tile_counters(int index);

// These two are for timing alone. See kernels/timing.
Tensor wmma_baseline(const Arguments& arguments);
void hold_sms(int count, const Tensor& signals, double most_seconds);

}  // namespace cuda

}  // namespace cutlass_ops
