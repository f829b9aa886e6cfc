// Divides the projections' result into q, k and v, with each head's norm and RoPE.
#include "binding/ops/heads.h"

#include "binding/layers/layer.h"
#include "binding/ops/norm.h"
#include "binding/ops/ops.h"
#include "core/block_limits.h"

namespace cutlass_ops::layers {
namespace {

Tensors heads_derivative(const Tensors& incoming, Backward backward) {
  const auto& [options, to, wanted, saved, leading, attached] = backward;
  const Heads& heads = std::get<Heads>(options.pass);
  Tensors grads(heads.size());
  Tensor any;
  for (size_t i = 0; i < heads.size(); ++i) {
    if (incoming[i].defined())
      any = grads[i] = heads.has(i, Heads::kHeadsFirst) ? incoming[i].transpose(1, 2) : incoming[i];
  }
  if (!any.defined()) return Tensors(wanted.size());
  for (size_t i = 0; i < heads.size(); ++i) {
    if (!grads[i].defined())
      grads[i] = any.new_zeros_symint(
          {any.sym_size(0), any.sym_size(1), heads.counts[i], any.sym_size(3)});
  }
  const bool wants_gains = std::count(wanted.begin() + 1, wanted.end(), true);
  return heads_backward(heads,
                        {saved[0], saved[1], saved[2], Tensors(saved.begin() + 3, saved.end())},
                        grads, to[0].dtype, wants_gains);
}

void check_heads(const Heads& heads, const HeadsTensors& given) {
  const auto& [x, cos, sin, gains] = given;
  TORCH_CHECK(x.dim() == 4 && heads.size() <= kMaxSegments && heads.steps.size() == heads.size() &&
                  gains.size() == heads.size() && x.sym_size(2) == heads.first_of(heads.size()),
              "_heads: the parts ", heads.counts, " do not suit x of shape ", x.sym_sizes());
  for (size_t i = 0; i < heads.size(); ++i) {
    TORCH_CHECK(!gains[i].defined() || (heads.has(i, Heads::kNormalizes) &&
                                        gains[i].sym_sizes() == x.sym_sizes().slice(3)),
                "_heads: a gain does not suit x of shape ", x.sym_sizes());
  }
  if (!heads.any_has(Heads::kRotates)) return;
  const int64_t width = heads.rotary_width;
  const auto suits = [&](const Tensor& table) {
    return table.defined() && table.dim() == 4 &&
           (table.sym_size(3) == width || 2 * table.sym_size(3) == width) &&
           expands_to(table.sym_sizes(), {x.sym_size(0), x.sym_size(1), 1, table.sym_size(3)});
  };
  TORCH_CHECK(width > 0 && width % 2 == 0 && width <= x.sym_size(3) && suits(cos) && suits(sin) &&
                  cos.sym_size(3) == sin.sym_size(3),
              "_heads: cos and sin do not suit a rotary width of ", width, " in x of shape ",
              x.sym_sizes());
}

Tensors heads_layer(const Tensor& x, const OptionalTensor& cos, const OptionalTensor& sin,
                    const OptionalTensors& gains, at::IntArrayRef counts, at::IntArrayRef steps,
                    int64_t rotary_width, bool is_interleaved, double eps, double offset,
                    ScalarType dtype) {
  const Heads heads{counts.vec(), steps.vec(), rotary_width, is_interleaved, eps, offset};
  const HeadsTensors given{x, cos.value_or(Tensor()), sin.value_or(Tensor()), tensors_in(gains)};
  check_heads(heads, given);
  Tensors all{x};
  all.insert(all.end(), given.gains.begin(), given.gains.end());
  all.insert(all.end(), {given.cos, given.sin});
  const at::TensorList inputs = at::TensorList(all).slice(0, 1 + heads.size());
  const c10::SymInt width = x.sym_size(3);
  const bool fuses = suit_block_passes(all, dtype) && !are_transformed(all) &&
                     !autograd::compute_requires_grad(cos, sin) &&
                     (x.is_cpu() || (width % kHeadStep == 0 && rotary_width % kRotaryStep == 0 &&
                                     width <= kMostHeadWidth));
  const bool trains = fuses && autograd::compute_requires_grad(inputs);
  std::optional<Unrecorded> unrecorded;
  if (fuses) unrecorded.emplace(x);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Tensors results = (fuses ? heads_forward : heads_in_steps)(heads, given, dtype);
  for (size_t i = 0; i < heads.size(); ++i) {
    if (!heads.has(i, Heads::kHeadsFirst)) continue;
    results[i] = results[i].transpose(1, 2);
    // Autograd cannot give a view a history of our own.
    if (fuses && results[i].is_view()) results[i] = results[i].detach();
  }
  if (!trains) return results;
  const auto node = make_node<LayerBackward>();
  node->set_up("FusedHeadsBackward", heads_derivative, inputs, {dtype, {}, {}, {}, {}, heads});
  node->set_outputs(results);
  node->save(x, heads.any_has(Heads::kNormalizes));
  node->save(given.cos);
  node->save(given.sin);
  for (const Tensor& gain : given.gains) node->save(gain);
  return results;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cutlass_ops, library) {
  define_composite(
      library, "_heads",
      "(Tensor x, Tensor? cos, Tensor? sin, Tensor?[] gains, int[] counts, int[] steps, int "
      "rotary_width, bool is_interleaved, float eps, float offset, ScalarType dtype) -> Tensor[]",
      TORCH_FN(heads_layer));
}

}  // namespace cutlass_ops::layers
