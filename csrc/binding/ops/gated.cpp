// gated_mlp's two fused products: activation(a @ gate) * (a @ up) with, if they are kept, those two
// products, and the gradients of the two where a @ b is that of the result.
#include "binding/ops/fused.h"

namespace cutlass_ops {
namespace {

using Op = Epilogue::Op;

// A kernel reads a pair of tensors by one set of strides.
template <auto kCompute>
Computed compute_pair(Arguments arguments, const Tensor& first, const Tensor& second) {
  arguments.paired = &second;
  result_shape(arguments);
  const auto misalignment = [](const Tensor& own) {
    return reinterpret_cast<uintptr_t>(own.const_data_ptr()) % kVectorBytes;
  };
  const bool may_fuse = kCompute == compute && first.strides() == second.strides() &&
                        misalignment(first) == misalignment(second);
  return may_fuse ? compute(arguments) : compute_in_two_steps(arguments);
}

template <auto kCompute>
std::tuple<Tensor, Tensor, Tensor> gated(const Tensor& a, const Tensor& gate, const Tensor& up,
                                         std::string_view activation, int64_t keep_inputs,
                                         OptionalName kernel) {
  const Epilogue epilogue = epilogue_of(Op::gate, activation, keep_inputs);
  const auto [result, kept] =
      compute_pair<kCompute>({a, gate, {}, 1, 1, {}, {}, kernel, {}, epilogue}, gate, up);
  return {result, kept_or_empty(kept[0], result), kept_or_empty(kept[1], result)};
}

template <auto kCompute>
std::tuple<Tensor, Tensor> backpropagated_gate(const Tensor& a, const Tensor& b, const Tensor& gate,
                                               const Tensor& up, std::string_view activation,
                                               OptionalName kernel) {
  const Epilogue epilogue = epilogue_of(Op::backpropagate_gate, activation);
  const auto [of_gate, others] =
      compute_pair<kCompute>({a, b, gate, 1, 1, {}, {}, kernel, {}, epilogue}, gate, up);
  return {of_gate, others[0]};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cutlass_ops, library) {
  library.set_python_module("cutlass_ops._ops.gated_mlp");
  define_fused<gated<compute>, gated<compute_in_two_steps>>(
      library, "_gated",
      "(Tensor a, Tensor gate, Tensor up, str activation, int keep_inputs, str? kernel_name=None)"
      " -> (Tensor, Tensor, Tensor)");
  define_fused<backpropagated_gate<compute>, backpropagated_gate<compute_in_two_steps>>(
      library, "_backpropagated_gate",
      "(Tensor a, Tensor b, Tensor gate, Tensor up, str activation, str? kernel_name=None)"
      " -> (Tensor, Tensor)");
}

}  // namespace cutlass_ops
