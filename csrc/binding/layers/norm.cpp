// A norm, with the residual add before it or after it.
#include "binding/ops/norm.h"

#include "binding/layers/layer.h"
#include "binding/ops/ops.h"
#include "core/block_limits.h"

namespace cutlass_ops::layers {
namespace {

Tensors norm_derivative(const Tensors& grads, Backward backward) {
  const auto& [options, to, wanted, saved, leading, attached] = backward;
  const Norm& norm = std::get<Norm>(options.pass);
  const Tensor &x = saved[0], &dy = grads[0], dstream = grads.size() > 1 ? grads[1] : Tensor();
  if (!dy.defined())
    return {dstream.defined() ? times(dstream, norm.scale) : dstream,
            {},
            wanted[2] ? dstream : Tensor()};
  const bool has_own_branch = wanted[0] && (norm.scale != 1 || to[0].dtype != x.scalar_type());
  const auto [dx, dbranch, dgain] =
      norm_backward(norm, {x, saved[1], dy, dstream},
                    has_own_branch ? std::optional(to[0].dtype) : std::nullopt, wanted[1]);
  return {has_own_branch ? dbranch : dx, dgain, !wanted[2] ? Tensor() : norm.adds_after ? dy : dx};
}

// Gives the norm's result. With `gives_stream` what it normalized follows, so that the gradient of
// the residual's other use joins in the one backward pass.
//
// With `defers`, it may leave the result to the pass that quantizes it. The result then has no
// values and only takes the gradient, and each row's factor comes last.
Tensors norm_layer(const Tensor& x, const OptionalTensor& given_gain,
                   const OptionalTensor& given_residual, double eps, double offset, double scale,
                   bool centers, bool adds_after, bool gives_stream, ScalarType dtype,
                   bool defers) {
  const Norm norm{eps, offset, scale, centers, adds_after};
  const Tensors inputs{x, given_gain.value_or(Tensor()), given_residual.value_or(Tensor())};
  const Tensor &gain = inputs[1], &residual = inputs[2];
  const bool adds_first = residual.defined() && !adds_after;
  TORCH_CHECK(x.dim() > 0 &&
                  (!gain.defined() || gain.sym_sizes() == x.sym_sizes().slice(x.dim() - 1)) &&
                  (!residual.defined() || residual.sym_sizes() == x.sym_sizes()),
              "_norm: the gain or the residual does not suit x of shape ", x.sym_sizes());
  TORCH_CHECK(adds_first ? gives_stream : scale == 1,
              "_norm: a scale and a stream go with a residual that is added first");
  const ScalarType of_sum =
      adds_after
          ? dtype
          : c10::promoteTypes(x.scalar_type(), residual.defined() ? residual.scalar_type() : dtype);
  TORCH_CHECK(!residual.defined() || residual.scalar_type() == of_sum,
              "_norm: the residual must have the dtype of the sum");
  const c10::SymInt cols = x.sym_size(-1);
  const bool fuses = suit_block_passes(inputs, dtype) && !are_transformed(inputs) &&
                     (x.is_cpu() || (cols % kNormStep == 0 && cols <= kMostNormWidth));
  const bool trains = fuses && autograd::compute_requires_grad(inputs);
  const at::AutoGradMode mode(!fuses && at::GradMode::is_enabled());
  // Reading a wider stream twice would cost what storing the result does.
  defers &= fuses && !centers && !adds_after && dtype == (adds_first ? residual : x).scalar_type();
  Tensors results =
      fuses ? norm_forward(norm, x, gain, residual, defers ? std::nullopt : std::optional(dtype))
            : norm_in_steps(norm, x, gain, residual, dtype);
  Tensor factors;
  if (defers) {
    const c10::SymDimVector strides(x.dim(), 0);
    factors = std::exchange(results[0], x.new_empty_strided_symint(x.sym_sizes(), strides, dtype));
  }
  if (gives_stream && !adds_first) results.push_back(trains && x.requires_grad() ? x.detach() : x);
  if (trains) {
    const auto node = make_node<LayerBackward>();
    node->set_up("FusedNormBackward", norm_derivative, inputs, {dtype, {}, {}, {}, {}, norm});
    node->set_outputs(at::TensorList(results).slice(0, results.size() - results.back().is_same(x)));
    node->save(adds_first ? results[1] : x);
    node->save(gain);
  }
  if (defers) results.push_back(factors);
  return results;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cutlass_ops, library) {
  define_composite(
      library, "_norm",
      "(Tensor x, Tensor? gain, Tensor? residual, float eps, float offset, float scale, bool "
      "centers, bool adds_after, bool gives_stream, ScalarType dtype, bool defers=False) -> "
      "Tensor[]",
      TORCH_FN(norm_layer));
}

}  // namespace cutlass_ops::layers
