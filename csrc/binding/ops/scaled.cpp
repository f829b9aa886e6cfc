// scaled_gemm's product, on 8-bit kernels or from wider copies.
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "binding/call/backends.h"
#include "binding/call/scales.h"
#include "binding/ops/ops.h"

namespace cutlass_ops {
namespace {

// As widened() has it.
Tensor from_wider_copies(const Arguments& arguments, const Problem& problem) {
  const Problem part = widened(problem);
  const Scaling::Span span = problem.span_of_k();
  const bool in_integers = problem.dtype() == DType::i8 && span == Scaling::all;
  const ScalarType wide = part.dtype() == DType::f32 ? at::kFloat : at::kHalf;
  const ScaleMatrix of_a = ScaleMatrix::of_a(arguments), of_b = ScaleMatrix::of_b(arguments);
  const bool has_scales = arguments.scaled->a && has_product(problem);
  const auto factors = [&](const ScaleMatrix& scale) {
    return !has_scales ? Tensor() : span == Scaling::one ? scale.by_values() : scale.by_rows();
  };
  const Tensor rows = factors(of_a), cols = factors(of_b);

  Tensor sums = at::zeros({problem.m, problem.n},
                          arguments.a.options().dtype(in_integers ? at::kLong : at::kFloat));
  for (int64_t begin = 0; has_product(problem) && begin < problem.k; begin += part.k) {
    const Tensor a = arguments.a.slice(1, begin, begin + part.k).to(wide);
    const Tensor b = arguments.b.slice(0, begin, begin + part.k).to(wide);
    if (span == Scaling::one) a.mul_(rows), b.mul_(cols.t());
    const OptionalName precision = wide == at::kFloat ? OptionalName("ieee") : std::nullopt;
    const Tensor product = compute({a, b, {}, 1, 1, at::kFloat, precision});
    if (span == Scaling::block) {
      const auto own = [&](const Tensor& all) {
        return all.narrow(1, std::min(begin / kScaleBlock, all.size(1) - 1), 1);
      };
      product.mul_(own(rows).mul(own(cols).t()));
    }
    sums.add_(product.to(sums.scalar_type()));
  }
  if (arguments.result_dtype() != at::kInt) sums = sums.to(at::kFloat);
  if (has_scales && span == Scaling::all) {
    sums.mul_(rows.slice(1, 0, 1).mul(cols.slice(1, 0, 1).t()));
  }
  if (arguments.has_c()) sums.add_(*arguments.c);
  return sums.to(arguments.result_dtype());
}

// From copies that include their scales. Those of integers with none are exact.
Tensor from_wider_groups(const Arguments& arguments) {
  const bool has_scales = arguments.scaled->a.has_value();
  const ScalarType wide = has_scales ? at::kFloat : at::kDouble;
  const Tensor a = arguments.a.to(wide), b = arguments.b.to(wide);
  if (has_scales && a.numel() > 0 && b.numel() > 0) {
    a.mul_(ScaleMatrix::of_a(arguments).by_values());
    b.mul_(ScaleMatrix::of_b(arguments).by_values().mT());
  }
  const OptionalTensor bias =
      arguments.has_c() ? OptionalTensor(arguments.c->to(wide)) : std::nullopt;
  const Tensor sums = grouped_op().call(a, b, *arguments.offsets, bias, {}, {});
  return (arguments.result_dtype() == at::kInt ? sums.to(at::kLong) : sums)
      .to(arguments.result_dtype());
}

Tensor scaled(const Tensor& a, const Tensor& b, const OptionalTensor& a_scale,
              const OptionalTensor& b_scale, const OptionalTensor& c, ScalarType out_dtype,
              bool fast_sums, OptionalName kernel, std::optional<int64_t> split_k,
              const OptionalTensor& offsets, bool marked) {
  const Scalar one = 1;
  const Scaled scales{a_scale, b_scale, fast_sums, marked};
  Arguments arguments{a, b, c, one, one, out_dtype, {}, kernel, split_k};
  arguments.scaled = &scales;
  arguments.offsets = offsets ? &*offsets : nullptr;
  const c10::SymDimVector symbolic = result_shape(arguments);
  const at::IntArrayRef shape = C10_AS_INTARRAYREF_SLOW(symbolic);
  // The kernels add c as a float.
  if (out_dtype == at::kInt && arguments.has_c() && !offsets) {
    return scaled(a, b, a_scale, b_scale, {}, out_dtype, fast_sums, kernel, split_k, {}, false)
        .add_(*c);
  }
  const Request request = request_of(arguments, compiled_menu());
  const Problem problem = problem_of(arguments, request, shape);
  if (!on_gpu(a)) {
    cpu::check_unforced(arguments);
  } else if (has_product(problem) &&
             (kernel || compiled_menu().serves(problem, cuda::whole_device(a.get_device())))) {
    return cuda::gemm(arguments, shape).result;
  }
  return offsets ? from_wider_groups(arguments) : from_wider_copies(arguments, problem);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cutlass_ops, library) {
  library.set_python_module("cutlass_ops._ops.scaled_gemm");
  define_op(library, "_scaled_gemm",
            "(Tensor a, Tensor b, Tensor? a_scale, Tensor? b_scale, Tensor? c, "
            "ScalarType out_dtype, bool fast_sums=False, str? kernel_name=None, int? split_k=None, "
            "Tensor? offsets=None, bool marked=False) "
            "-> Tensor",
            TORCH_FN(scaled), torch::autograd::autogradNotImplementedFallback());
}

}  // namespace cutlass_ops
