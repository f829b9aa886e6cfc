// gemm's derivatives.
#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/library.h>

#include <numeric>

#include "binding/ops/node.h"
#include "binding/ops/ops.h"
#include "core/problem.h"

namespace cutlass_ops {
namespace {

// The batch dimensions of both factors along which an operand of these sizes was broadcast.
at::DimVector sharing_dims(c10::SymIntArrayRef sizes, const Tensor& left, const Tensor& right) {
  const auto lacks = [](c10::SymIntArrayRef of, int64_t dim) {
    return -dim > int64_t(of.size()) || is_one(of.end()[dim]);
  };
  at::DimVector dims;
  for (int64_t dim = -std::min(left.dim(), right.dim()); dim < -2; ++dim) {
    if (lacks(sizes, dim) && !lacks(left.sym_sizes(), dim)) dims.push_back(dim);
  }
  return dims;
}

// Those of `dims` that are within `rank` are left with a size of 1.
Tensor folded_into_rows(const Tensor& tensor, at::IntArrayRef dims, int64_t rank) {
  const int64_t first = -2 - int64_t(dims.size());
  at::DimVector places(dims.size());
  std::iota(places.begin(), places.end(), first);
  Tensor folded = tensor.movedim(dims, places).flatten(first, -2);
  for (auto dim = dims.rbegin(); dim != dims.rend() && -*dim <= rank; ++dim) {
    folded = folded.unsqueeze(*dim);
  }
  return folded;
}

struct GemmBackward final : ProductBackward {
  // What a gradient must know of its operand, which itself may not be saved.
  struct Form {
    c10::SymDimVector sizes;
    bool column_major;
  };

  Form form_a, form_b;
  Scalar alpha, beta;
  std::optional<std::string> precision;

  std::string name() const override { return "GemmBackward"; }

  // The engine sums each gradient over broadcast dimensions and casts it to its input's dtype.
  autograd::variable_list apply(autograd::variable_list&& grads) override {
    const std::lock_guard lock(mutex_);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    autograd::variable_list inputs(3);
    if (!grads[0].defined()) return inputs;
    const bool wants_a = task_should_compute_output(0), wants_b = task_should_compute_output(1);
    Tensor grad = wants_a || wants_b ? grads[0].to(dtype) : Tensor();
    Form form_b = this->form_b;
    // A batch of narrow matrices under one a: by columns, both products read it as one matrix.
    if (grad.defined() && form_a.sizes.size() == 2 && grad.dim() > 2 &&
        grad.sym_size(-1).maybe_as_int().value_or(kUsesThatHideALoad) < kUsesThatHideALoad) {
      grad = grad.mT().contiguous().mT();
      form_b.column_major = true;
    }
    if (wants_a) inputs[0] = gradient(form_a, grad, b.unpack().mT());
    if (wants_b) inputs[1] = gradient(form_b, a.unpack().mT(), grad);
    if (task_should_compute_output(2)) inputs[2] = times(grads[0], beta);
    return inputs;
  }

  // A matrix that a batch shares gets one product, with that batch folded into K.
  Tensor gradient(const Form& form, Tensor left, Tensor right) const {
    const at::DimVector shared = sharing_dims(form.sizes, left, right);
    const int64_t rank = form.sizes.size();
    if (!shared.empty()) {
      left = folded_into_rows(left.mT(), shared, rank).mT();
      right = folded_into_rows(right, shared, rank);
    }
    const auto product = [&](const Tensor& x, const Tensor& y) {
      return gemm_op().call(x, y, {}, alpha, 0, {}, precision, {}, {}, {});
    };
    // In its operand's layout, a gradient is kept without a copy.
    const Tensor grad =
        form.column_major ? product(right.mT(), left.mT()).mT() : product(left, right);
    // The engine would drop leading dimensions of size 1 by a sum, which copies.
    return grad.dim() == rank ? grad : grad.view_symint(form.sizes);
  }
};

Tensor tangent_of(const Arguments& arguments, const Tensor& result) {
  const Tensor &a = arguments.a, &b = arguments.b;
  const OptionalTensor& c = arguments.c;
  Tensor tangent;
  if (autograd::isFwGradDefined(c)) {
    tangent = tangent_of_c(*c, arguments.beta, result);
  }
  const auto add_product = [&](const Tensor& x, const Tensor& y) {
    const OptionalTensor sum = tangent.defined() ? OptionalTensor(tangent) : std::nullopt;
    tangent = gemm_op().call(x, y, sum, arguments.alpha, 1, arguments.out_dtype,
                             arguments.precision, {}, {}, {});
  };
  if (autograd::isFwGradDefined(a)) add_product(a._fw_grad(0), b._fw_primal(0));
  if (autograd::isFwGradDefined(b)) add_product(a._fw_primal(0), b._fw_grad(0));
  return tangent;
}

// The product gathers a batch that no one stride steps through, and so would the gradient of the
// matrix that this batch shares. One copy, made first and saved, serves both.
std::pair<Tensor, Tensor> gathered_once(const Arguments& arguments) {
  const Tensor &a = arguments.a, &b = arguments.b;
  const bool a_is_batch = a.dim() > 2;
  const Tensor &batch = a_is_batch ? a : b, &shared = a_is_batch ? b : a;
  if (batch.dim() <= 2 || shared.dim() != 2 || !autograd::compute_requires_grad(shared) ||
      at::areAnyTensorSubclassLike({a, b, arguments.has_c() ? *arguments.c : a}) ||
      (a_is_batch && a.is_contiguous())) {
    return {a, b};
  }
  const c10::SymDimVector shape = result_shape(arguments);
  const Problem problem = problem_of(arguments, {}, C10_AS_INTARRAYREF_SLOW(shape));
  if (problem.batch != 1) return {a, b};
  return {problem.a.scattered ? a.contiguous() : a,
          problem.b.scattered ? b.mT().contiguous().mT() : b};
}

Tensor gemm_with_derivatives(c10::DispatchKeySet keys, const Tensor& given_a, const Tensor& given_b,
                             const OptionalTensor& c, const Scalar& alpha, const Scalar& beta,
                             std::optional<ScalarType> out_dtype, OptionalName precision,
                             OptionalName kernel, std::optional<int64_t> split_k,
                             OptionalStream stream) {
  const StreamScope scope(stream, given_a);
  Tensor a, b;
  std::tie(a, b) = gathered_once({given_a, given_b, c, alpha, beta, out_dtype, precision, {}, {}});
  const Tensor result = [&] {
    const at::AutoDispatchBelowADInplaceOrView below;
    return gemm_op().redispatch(keys & c10::after_autograd_keyset, a, b, c, alpha, beta, out_dtype,
                                precision, kernel, split_k, std::nullopt);
  }();

  if (autograd::compute_requires_grad(a, b, c)) {
    const auto node = record_product<GemmBackward>(result, a, b, c);
    node->form_a = {c10::SymDimVector(a.sym_sizes()), is_column_major(given_a)};
    node->form_b = {c10::SymDimVector(b.sym_sizes()), is_column_major(given_b)};
    node->alpha = alpha;
    node->beta = beta;
    node->precision = precision;
  }
  const Tensor tangent = tangent_of({a, b, c, alpha, beta, out_dtype, precision, {}, {}}, result);
  if (tangent.defined()) result._set_fw_grad(tangent, 0, /*is_inplace_op=*/false);
  return result;
}

void refuse_gradients(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                      torch::jit::Stack* stack) {
  const auto values = torch::jit::last(*stack, op.schema().arguments().size());
  const auto has_derivatives = [](const c10::IValue& value) {
    return value.isTensor() && (autograd::compute_requires_grad(value.toTensor()) ||
                                autograd::isFwGradDefined(value.toTensor()));
  };
  TORCH_CHECK(std::none_of(values.begin(), values.end(), has_derivatives),
              "gemm: out= does not support autograd, but an argument requires grad. Call it "
              "without out=, or under torch.no_grad()");
  const at::AutoDispatchBelowAutograd below;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(cutlass_ops, Autograd, library) {
  library.impl("gemm", TORCH_FN(gemm_with_derivatives));
  library.impl("_gemm_out", torch::CppFunction::makeFromBoxedFunction<refuse_gradients>());
}

}  // namespace cutlass_ops
