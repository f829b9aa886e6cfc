#include "binding/layers/support.h"

#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/function.h>

namespace cutlass_ops {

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
