// gemm's schemas, and the layer that checks a call and hands it to its device.
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/variable.h>

#include "binding/call/backends.h"
#include "binding/ops/ops.h"

namespace cutlass_ops {
namespace {

Tensor gemm(const Tensor& a, const Tensor& b, const OptionalTensor& c, const Scalar& alpha,
            const Scalar& beta, std::optional<ScalarType> out_dtype, OptionalName precision,
            OptionalName kernel, std::optional<int64_t> split_k, OptionalStream stream) {
  const StreamScope scope(stream, a);
  const Arguments arguments{a, b, c, alpha, beta, out_dtype, precision, kernel, split_k};
  return compute(arguments);
}

void gemm_out(const Tensor& out, const Tensor& a, const Tensor& b, const OptionalTensor& c,
              const Scalar& alpha, const Scalar& beta, std::optional<ScalarType> out_dtype,
              OptionalName precision, OptionalName kernel, std::optional<int64_t> split_k,
              OptionalStream stream) {
  const StreamScope scope(stream, a);
  const ScalarType dtype = out_dtype.value_or(out.scalar_type());
  const Arguments arguments{a, b, c, alpha, beta, dtype, precision, kernel, split_k};
  check_out(arguments, out);
  const bool gpu = on_gpu(a);
  check_no_overlap(arguments, out);
  // torch's fallback for negative views cannot serve an op that returns nothing.
  const bool negative = out.is_neg() || a.is_neg() || b.is_neg() || (c && c->is_neg());
  if (gpu && !negative) {
    cuda::gemm_into(arguments, out);
    return;
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  out.copy_(gemm_op().call(a, b, c, alpha, beta, dtype, precision, kernel, split_k, std::nullopt));
}

// out += a @ b. Where it can, it has the plan of the bare product, and so not the bits of gemm with
// a c.
void add_product(const Tensor& out, const Tensor& a, const Tensor& b, OptionalName kernel) {
  const OptionalTensor no_c;
  const Scalar one = 1;
  const Arguments arguments{a, b, no_c, one, one, out.scalar_type(), {}, kernel};
  check_out(arguments, out);
  check_no_overlap(arguments, out);
  const bool is_plain = on_gpu(a) && !(out.is_neg() || a.is_neg() || b.is_neg());
  if (!is_plain || !cuda::add_in_place(arguments, out))
    gemm_out(out, a, b, out, one, one, {}, {}, kernel, {}, {});
}

// out = a @ b + c, under a bound of core/bound.h. A c that is `out` is added as above.
void bounded_product(const Tensor& out, const Tensor& a, const Tensor& b, const OptionalTensor& c,
                     const Tensor& bound, bool bounds_k, OptionalName kernel,
                     std::optional<int64_t> split_k) {
  const OptionalTensor no_c;
  const Scalar one = 1;
  const auto with = [&](const OptionalTensor& added) {
    return Arguments{a,       b,       added,
                     one,     one,     out.scalar_type(),
                     {},      kernel,  split_k,
                     nullptr, nullptr, nullptr,
                     nullptr, &bound,  bounds_k ? Bounded::in_k : Bounded::in_m};
  };
  check_out(with(c), out);
  check_no_overlap(with(c), out);
  TORCH_CHECK(on_gpu(a), "_bounded_product needs CUDA tensors");
  if (!c || !c->is_same(out) || !cuda::add_in_place(with(no_c), out)) cuda::gemm_into(with(c), out);
}

void bump_version_of_out(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                         torch::jit::Stack* stack) {
  const Tensor out = stack->end()[-int64_t(op.schema().arguments().size())].toTensor();
  {
    const at::AutoDispatchBelowADInplaceOrView below;
    op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
  }
  torch::autograd::impl::bump_version(out);
}

}  // namespace

Tensor compute(const Arguments& arguments) {
  const c10::SymDimVector shape = result_shape(arguments);
  if (!on_gpu(arguments.a)) return cpu::gemm(arguments);
  return cuda::gemm(arguments, C10_AS_INTARRAYREF_SLOW(shape)).result;
}

const c10::TypedOperatorHandle<GemmOp>& gemm_op() {
  static const auto op = op_named<GemmOp>("cutlass_ops::gemm");
  return op;
}

const c10::TypedOperatorHandle<AddProductOp>& add_product_op() {
  static const auto op = op_named<AddProductOp>("cutlass_ops::_add_product");
  return op;
}

TORCH_LIBRARY(cutlass_ops, library) {
  const auto arguments = [](const std::string& kernel) {
    return "Tensor a, Tensor b, Tensor? c=None, Scalar alpha=1, Scalar beta=1, *, "
           "ScalarType? out_dtype=None, str? precision=None, str? " +
           kernel + "=None, int? split_k=None, Stream? stream=None";
  };
  const auto define = [&](const std::string& schema) {
    library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  };
  library.set_python_module("cutlass_ops._ops.gemm");
  define("gemm(" + arguments("kernel") + ") -> Tensor");
  // Inductor cannot pass an argument named `kernel`, so it calls these.
  define("_gemm(" + arguments("kernel_name") + ") -> Tensor");
  define("_gemm_out(Tensor(a!) out, " + arguments("kernel_name") + ") -> ()");
  define("_add_product(Tensor(a!) out, Tensor a, Tensor b, str? kernel_name=None) -> ()");
  define(
      "_bounded_product(Tensor(a!) out, Tensor a, Tensor b, Tensor? c, Tensor bound, bool "
      "bounds_k, str? kernel_name=None, int? split_k=None) -> ()");
}

// This key covers every backend, so that a sparse tensor meets our checks and their message.
TORCH_LIBRARY_IMPL(cutlass_ops, CompositeExplicitAutograd, library) {
  library.impl("gemm", TORCH_FN(gemm));
  library.impl("_gemm", TORCH_FN(gemm));
  library.impl("_gemm_out", TORCH_FN(gemm_out));
  library.impl("_add_product", TORCH_FN(add_product));
  library.impl("_bounded_product", TORCH_FN(bounded_product));
}

TORCH_LIBRARY_IMPL(cutlass_ops, ADInplaceOrView, library) {
  for (const char* name : {"_gemm_out", "_add_product", "_bounded_product"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<bump_version_of_out>());
}

TORCH_LIBRARY_IMPL(cutlass_ops, Negative, library) {
  for (const char* name : {"_gemm_out", "_add_product"})
    library.impl(name, torch::CppFunction::makeFallthrough());
}

}  // namespace cutlass_ops
