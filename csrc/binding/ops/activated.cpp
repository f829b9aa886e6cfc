// linear's forward product: activation(a @ b + bias) and, if they are kept, the activation's
// inputs.
#include "binding/activation.h"

namespace cutlass_ops {
namespace {

template <auto kCompute>
std::tuple<Tensor, Tensor> activated(const Tensor& a, const Tensor& b, const OptionalTensor& bias,
                                     std::string_view activation, int64_t keep_inputs,
                                     OptionalName kernel, std::optional<int64_t> split_k) {
  const Epilogue epilogue = epilogue_named(activation, false, keep_inputs);
  const auto [result, inputs] = kCompute({a, b, bias, 1, 1, {}, {}, kernel, split_k, epilogue});
  return {result, keep_inputs ? inputs : a.new_empty_symint({result.sym_size(0), 0})};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cutlass_ops, library) {
  library.set_python_module("cutlass_ops._ops.linear");
  // keep_inputs is an int, because DTensor leaves a bool out of the key of its cached shapes.
  library.def(
      "_activated(Tensor a, Tensor b, Tensor? bias, str activation, int keep_inputs, "
      "str? kernel_name=None, int? split_k=None) -> (Tensor, Tensor)",
      {at::Tag::pt2_compliant_tag});
  library.impl("_activated", c10::DispatchKey::CompositeExplicitAutograd,
               TORCH_FN(activated<compute>));
  library.impl("_activated", c10::DispatchKey::Autograd,
               torch::CppFunction::makeFromBoxedFunction<
                   unfuse_for_autograd<activated<compute_in_two_steps>>>());
}

}  // namespace cutlass_ops
