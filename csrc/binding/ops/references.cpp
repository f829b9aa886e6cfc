#include "binding/ops/references.h"

#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/rsub.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/threshold_backward.h>

#include <map>

#include "binding/call/fusion.h"

namespace cutlass_ops {
namespace {

// Each list is in the order of the epilogue's entry.
struct In {
  at::TensorList accumulators, inputs;
  at::ArrayRef<double> scalars;
  Activation activation;

  const char* gelu_form() const { return activation == Activation::gelu_tanh ? "tanh" : "none"; }

  Tensor activate(const Tensor& x) const {
    return activation == Activation::relu   ? x.relu()
           : activation == Activation::silu ? at::silu(x)
                                            : at::gelu(x, gelu_form());
  }

  Tensor backpropagate(const Tensor& grad, const Tensor& x) const {
    if (activation == Activation::relu) return at::threshold_backward(grad, x, 0);
    if (activation != Activation::silu) return at::gelu_backward(grad, x, gelu_form());
    const bool is_followed =
        at::GradMode::is_enabled() && (grad.requires_grad() || x.requires_grad());
    if (!is_followed) return at::silu_backward(grad, x);
    // silu_backward has no derivative.
    const Tensor sigmoid = x.sigmoid();
    return grad.mul(sigmoid).mul(x.mul(at::rsub(sigmoid, 1)).add(1));
  }

  Tensors through_gate(const Tensor& grad) const {
    const Tensor &gate = inputs[0], &up = inputs[1];
    return {backpropagate(grad.mul(up), gate), grad.mul(activate(gate))};
  }
};

// Each gives all the outputs of its entry.
const std::map<std::string_view, Tensors (*)(const In&)> kReferences = {
    {"linear", [](const In& in) { return in.accumulators.vec(); }},
    {"activate",
     [](const In& in) { return Tensors{in.activate(in.accumulators[0]), in.accumulators[0]}; }},
    {"dactivate",
     [](const In& in) { return Tensors{in.backpropagate(in.accumulators[0], in.inputs[0])}; }},
    {"gate",
     [](const In& in) {
       const Tensor &gate = in.accumulators[0], &up = in.accumulators[1];
       return Tensors{in.activate(gate).mul(up), gate, up};
     }},
    {"dgate", [](const In& in) { return in.through_gate(in.accumulators[0]); }},
    {"add_norm",
     [](const In& in) {
       const Tensor stream = in.accumulators[0].add(in.inputs[0]);
       const Tensor wide = stream.to(c10::promoteTypes(stream.scalar_type(), at::kFloat));
       return Tensors{stream, stream.mul(in.inputs[1]), wide.square().sum(-1)};
     }},
    {"add_dactivate",
     [](const In& in) {
       return Tensors{in.backpropagate(in.accumulators[0].add(in.inputs[1]), in.inputs[0])};
     }},
    {"add_dgate",
     [](const In& in) { return in.through_gate(in.accumulators[0].add(in.inputs[2])); }},
    // A head's epilogues pad their rows, and most depend on the tiles. Their steps are in Python.
};

}  // namespace

Tensors apply_reference(const Epilogue& epilogue, at::TensorList accumulators,
                        at::TensorList inputs, at::ArrayRef<double> scalars) {
  const EpilogueSpec& spec = epilogue.spec();
  const auto reference = kReferences.find(spec.name);
  TORCH_CHECK(reference != kReferences.end(), "the epilogue ", spec.name, " has no reference");
  TORCH_CHECK(int(accumulators.size()) == spec.accumulators &&
                  inputs.size() == spec.inputs.size() && int(scalars.size()) == spec.scalars,
              "these are not the arguments of the epilogue ", spec.name);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Tensors all = reference->second({accumulators, inputs, scalars, epilogue.activation}), stored;
  for (size_t place = 0; place < all.size(); ++place) {
    if (is_stored(spec.outputs.at(place), epilogue)) stored.push_back(std::move(all[place]));
  }
  return stored;
}

}  // namespace cutlass_ops
