// linear's forward product: activation(a @ b + bias) and, if they are kept, the activation's
// inputs.
#include "binding/ops/fused.h"

namespace cutlass_ops {
namespace {

template <auto kCompute>
std::tuple<Tensor, Tensor> activated(const Tensor& a, const Tensor& b, const OptionalTensor& bias,
                                     std::string_view activation, int64_t keep_inputs,
                                     OptionalName kernel, std::optional<int64_t> split_k) {
  const Epilogue epilogue = epilogue_of(Epilogue::Op::activate, activation, keep_inputs);
  const auto [result, kept] = kCompute({a, b, bias, 1, 1, {}, {}, kernel, split_k, epilogue});
  return {result, kept_or_empty(kept[0], result)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cutlass_ops, library) {
  library.set_python_module("cutlass_ops._ops.linear");
  // keep_inputs is an int, because DTensor leaves a bool out of the key of its cached shapes.
  define_fused<activated<compute>, activated<compute_in_two_steps>>(
      library, "_activated",
      "(Tensor a, Tensor b, Tensor? bias, str activation, int keep_inputs, "
      "str? kernel_name=None, int? split_k=None) -> (Tensor, Tensor)");
}

}  // namespace cutlass_ops
