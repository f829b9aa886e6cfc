// mlp's backward product: the gradient of an activation's inputs, where a @ b is that of its
// outputs.
#include "binding/ops/fused.h"

namespace cutlass_ops {
namespace {

template <auto kCompute>
Tensor backpropagated(const Tensor& a, const Tensor& b, const Tensor& inputs,
                      std::string_view activation, OptionalName kernel,
                      std::optional<int64_t> split_k) {
  const Epilogue epilogue = epilogue_of(Epilogue::Op::backpropagate, activation);
  return kCompute({a, b, inputs, 1, 1, {}, {}, kernel, split_k, epilogue}).result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cutlass_ops, library) {
  library.set_python_module("cutlass_ops._ops.mlp");
  define_fused<backpropagated<compute>, backpropagated<compute_in_two_steps>>(
      library, "_backpropagated",
      "(Tensor a, Tensor b, Tensor inputs, str activation, "
      "str? kernel_name=None, int? split_k=None) -> Tensor");
}

}  // namespace cutlass_ops
