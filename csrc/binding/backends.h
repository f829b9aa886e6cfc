// What the binding asks of the CPU and of CUDA. Arguments are checked by then.
#pragma once

#include "binding/arguments.h"

namespace cutlass_ops {

namespace cpu {

void check_unforced(const Arguments& arguments);

// Without the activation.
Tensor gemm(const Arguments& arguments);

}  // namespace cpu

// In a build with no kernels, each of these throws an error that says so.
namespace cuda {

struct Ran : Computed {
  const Kernel* kernel = nullptr;
  bool fused = false;
};

// Into a new result of that shape.
Ran gemm(const Arguments& arguments, at::IntArrayRef shape);

// An activation that is not fused leaves its result in a new tensor instead of `out`. A given
// `plan` must be one of candidates() for the problem of these very arguments.
Ran gemm_into(const Arguments& arguments, const Tensor& out, const Plan* plan = nullptr);

// Runs only a plan that is fused, and returns whether it was. Further outputs are laid out like
// `out`.
bool gemm_if_fused(const Arguments& arguments, const Tensor& out,
                   const std::array<Tensor, 2>& further);

// As RowSums, into a new `target`. With no places, `factors` has one for each row or one for all.
// Returns whether the tensors suit the kernel, which is several times faster than ATen's.
bool sum_rows(const Tensor& source, const Tensor& factors, const OptionalTensor& places,
              const Tensor& target);

// As TermBalance, of contiguous factors and gradients.
void balance_terms(const Tensor& terms, const Tensor& factors, const Tensor& row_grads,
                   const OptionalTensor& products);

// Its values, its scales, and whether those are of squares.
using QuantizedTensors = std::tuple<Tensor, Tensor, bool>;

// As QuantizeJob, of tensors that suit it. With an activation, the sources are those of a gate.
// Each result is followed by its transpose. Given scales divide the rows evenly among them.
void quantize(const std::vector<Tensor>& sources, const std::optional<std::string>& activation,
              const std::vector<std::optional<QuantizedTensors>>& results,
              const OptionalTensor& given_scales, bool in_rows);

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
