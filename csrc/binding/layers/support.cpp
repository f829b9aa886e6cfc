#include "binding/layers/support.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

namespace cutlass_ops {
namespace {

// `autograd.grad` takes the gradient in its place, and `backward(inputs=...)` may leave it out.
bool will_run(torch::autograd::Node* node) {
  const auto* plan = torch::autograd::get_current_graph_task_exec_info();
  if (!plan || plan->empty()) return plan != nullptr;
  const auto found = plan->find(node);
  return found != plan->end() && found->second.needed_ && !found->second.captures_;
}

// DDP's hook runs with or without a gradient, and reads only `.grad`.
bool has_watchers(torch::autograd::AccumulateGrad& node) {
  const auto is_ddps = [](const auto& hook) {
    return dynamic_cast<torch::autograd::utils::LambdaPostHook*>(hook.get()) != nullptr;
  };
  return !node.tensor_pre_hooks().empty() || !node.pre_hooks().empty() ||
         node.tensor_post_acc_grad_hooks() ||
         !std::all_of(node.post_hooks().begin(), node.post_hooks().end(), is_ddps);
}

// A weight's transpose, or its half, is a view of the cast that autocast keeps for the weight.
bool is_much_of_a_leaf(const at::Tensor& tensor) {
  if (!tensor.is_view() || at::isTensorSubclassLike(tensor)) return false;
  const at::TensorBase& base = tensor._base();
  return base.is_leaf() && base.requires_grad() && tensor.grad_fn() && base.is_contiguous() &&
         base.scalar_type() == tensor.scalar_type() && 2 * tensor.numel() >= base.numel();
}

thread_local std::vector<std::vector<at::Tensor>> held_parameters;

}  // namespace

void begin_holding(std::vector<at::Tensor> parameters) {
  held_parameters.push_back(std::move(parameters));
}

void end_holding() { held_parameters.pop_back(); }

bool is_held(const at::Tensor& tensor) {
  const auto is_it = [&](const at::Tensor& own) { return own.is_same(tensor); };
  return !held_parameters.empty() &&
         std::any_of(held_parameters.back().begin(), held_parameters.back().end(), is_it);
}

at::Tensor leaf_to_add_to(const torch::autograd::Node& node, size_t edge) {
  auto* const leaf =
      dynamic_cast<torch::autograd::AccumulateGrad*>(node.next_edge(edge).function.get());
  // Only on a GPU does one stream order all who add to it.
  if (!leaf || !leaf->variable.is_cuda() || !leaf->variable.requires_grad()) return {};
  const at::Tensor &weight = leaf->variable, &grad = weight.grad();
  const auto is_plain = [&](const at::Tensor& own) {
    return !at::isTensorSubclassLike(own) && own.is_contiguous() &&
           own.scalar_type() == weight.scalar_type();
  };
  if (!is_plain(weight) || (grad.defined() && (!is_plain(grad) || grad.requires_grad()))) return {};
  if (at::GradMode::is_enabled() || torch::autograd::AnomalyMode::is_enabled()) return {};
  const c10::Stream stream = c10::impl::VirtualGuardImpl(at::kCUDA).getStream(weight.device());
  const bool is_unseen = will_run(leaf) && !has_watchers(*leaf) && node.post_hooks().empty() &&
                         leaf->stream() == stream;
  return is_unseen ? weight : at::Tensor();
}

at::Tensor input_to_add_to(size_t edge) {
  const auto node = torch::autograd::get_current_node();
  return node && edge < node->num_outputs() ? leaf_to_add_to(*node, edge) : at::Tensor();
}

// The node has an edge for each tensor, which is valid if that needs a gradient.
std::vector<bool> gradients_asked_for(std::vector<bool> needs_input_grad) {
  const auto node = torch::autograd::get_current_node();
  if (!node) return needs_input_grad;
  std::vector<bool> of_valid_edges;
  for (size_t edge = 0; edge < node->num_outputs(); ++edge) {
    if (node->next_edge(edge).is_valid())
      of_valid_edges.push_back(node->task_should_compute_output(edge));
  }
  size_t next = 0;
  for (auto&& needs : needs_input_grad) needs = needs && of_valid_edges.at(next++);
  return needs_input_grad;
}

// torch's cache also keeps a cast that was made with gradients off, and would then drop the
// weight's gradient in a later call of the region. So ours have a history, and others are not used.
at::Tensor autocast_cast(const at::Tensor& tensor) {
  if (is_much_of_a_leaf(tensor)) {
    const at::Tensor base(tensor._base()), cast = autocast_cast(base);
    if (cast.is_same(base)) return tensor;
    return cast.as_strided(tensor.sizes(), tensor.strides(),
                           tensor.storage_offset() - base.storage_offset());
  }
  const c10::DeviceType device = tensor.device().type();
  const at::ScalarType dtype = at::autocast::get_autocast_dtype(device);
  const bool needs_history = at::GradMode::is_enabled() && tensor.requires_grad();
  const bool is_cached = tensor.requires_grad() && tensor.is_leaf() && !tensor.is_view();
  const at::Tensor cast = [&] {
    const at::AutoGradMode mode(is_cached || at::GradMode::is_enabled());
    return at::autocast::cached_cast(dtype, tensor, device);
  }();
  // Nor does the cache tell nested regions of two dtypes apart.
  const bool suits = cast.scalar_type() == dtype && (cast.requires_grad() || !needs_history);
  return suits || cast.is_same(tensor) ? cast : tensor.to(dtype);
}

}  // namespace cutlass_ops
