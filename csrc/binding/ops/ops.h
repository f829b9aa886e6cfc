// The ops as the dispatcher sees them.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/StreamGuard.h>
#include <torch/library.h>

#include "binding/call/arguments.h"

namespace cutlass_ops {

using OptionalStream = std::optional<c10::Stream>;

using GemmOp = Tensor(const Tensor& a, const Tensor& b, const OptionalTensor& c,
                      const Scalar& alpha, const Scalar& beta, std::optional<ScalarType> out_dtype,
                      OptionalName precision, OptionalName kernel, std::optional<int64_t> split_k,
                      OptionalStream stream);
using AddProductOp = void(const Tensor& out, const Tensor& a, const Tensor& b, OptionalName kernel);
using GroupedOp = Tensor(const Tensor& a, const Tensor& b, const Tensor& offsets,
                         const OptionalTensor& bias, std::optional<ScalarType> out_dtype,
                         OptionalName kernel);
using ProductOp = Tensors(at::TensorList a, at::TensorList b, const OptionalTensor& bias,
                          std::string_view epilogue, at::TensorList inputs, OptionalName activation,
                          int64_t saves, OptionalName kernel, std::optional<int64_t> split_k,
                          const OptionalTensor& offsets, const OptionalTensor& rows,
                          bool side_by_side, at::ArrayRef<double> scalars,
                          std::optional<ScalarType> out_dtype, const OptionalTensor& low_a,
                          const OptionalTensor& low_b);

using OptionalTensors = c10::List<OptionalTensor>;

// With an undefined tensor for each None.
inline Tensors tensors_in(const OptionalTensors& list) {
  Tensors tensors;
  for (const OptionalTensor own : list) tensors.push_back(own.value_or(Tensor()));
  return tensors;
}

template <class Signature>
auto op_named(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

const c10::TypedOperatorHandle<GemmOp>& gemm_op();
const c10::TypedOperatorHandle<AddProductOp>& add_product_op();
const c10::TypedOperatorHandle<GroupedOp>& grouped_op();
const c10::TypedOperatorHandle<ProductOp>& product_op();

// With one kernel for every device.
template <class Kernel, class Derivatives>
void define_op(torch::Library& library, const char* name, const std::string& signature,
               Kernel kernel, Derivatives derivatives) {
  library.def((name + signature).c_str(), {at::Tag::pt2_compliant_tag});
  library.impl(name, c10::DispatchKey::CompositeExplicitAutograd, kernel);
  library.impl(name, c10::DispatchKey::Autograd, std::move(derivatives));
}

// One that only a layer calls, which has the derivatives.
template <class Kernel, class Fake>
void define_pass(torch::Library& library, const char* name, const std::string& signature,
                 Kernel kernel, Fake fake) {
  define_op(library, name, signature, kernel, torch::CppFunction::makeFallthrough());
  library.impl(name, c10::DispatchKey::Meta, fake);
}

// Made of other ops, under autograd and vmap too.
template <class Kernel>
void define_composite(torch::Library& library, const char* name, const std::string& signature,
                      Kernel kernel) {
  library.def((name + signature).c_str(), {at::Tag::pt2_compliant_tag});
  library.impl(name, c10::DispatchKey::CompositeImplicitAutograd, kernel);
  library.impl(name, c10::DispatchKey::FuncTorchBatchedDecomposition, kernel);
}

inline bool on_gpu(const Tensor& a) {
  TORCH_CHECK(a.is_cuda() || a.is_cpu(), "gemm: tensors must be on a CUDA device or the CPU, not ",
              a.device());
  return a.is_cuda();
}

// Checks a call, and runs it on its device into a new result.
Tensor compute(const Arguments& arguments);

// Makes `stream=` current. The first layer of a call does so and passes no stream on, which puts
// casts, the result and the backward pass on that stream too.
class StreamScope {
 public:
  StreamScope(const OptionalStream& stream, const Tensor& a) {
    if (!stream || a.is_cpu() || a.is_meta()) return;
    TORCH_CHECK(stream->device() == a.device(), "gemm: a is on ", a.device(),
                " but the stream is on ", stream->device());
    guard_.reset_stream(*stream);
  }

 private:
  c10::OptionalStreamGuard guard_;
};

}  // namespace cutlass_ops
