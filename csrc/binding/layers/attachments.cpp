#include "binding/layers/attachments.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/randint.h>

#include "binding/ops/adapters.h"

namespace cutlass_ops::layers {

// Those of a group's weights that have an adapter.
struct Attachments::Adapted {
  Adapted(const Attachments& all, const Group& group) {
    if (all.factors_.empty()) return;
    for (size_t i = 0; i < group.matrices.size(); ++i) {
      const size_t weight = group.first + i;
      if (!all.factors_[2 * weight].defined()) continue;
      places.push_back(i);
      a.push_back(all.factors_[2 * weight]);
      b.push_back(all.factors_[2 * weight + 1]);
      const auto first = all.settings_.begin() + weight * Adapters::kSettings;
      settings.insert(settings.end(), first, first + Adapters::kSettings);
    }
    const Tensor& matrix = group.matrices[0];
    adapters = {a, b, settings, all.kept_.back(), matrix.defined() && matrix.sym_stride(1) != 1};
  }

  std::vector<size_t> places;  // in the group
  Tensors a, b;
  std::vector<double> settings;
  Adapters adapters;
};

Attachments::Attachments(const OptionalTensors& factors, at::ArrayRef<double> settings,
                         const OptionalTensors& packings, at::TensorList quantized)
    : factors_(tensors_in(factors)),
      packings_(tensors_in(packings)),
      quantized_(quantized),
      settings_(settings.vec()) {}

void Attachments::begin(const Tensor& x, size_t weights) {
  TORCH_CHECK((factors_.empty() || factors_.size() == 2 * weights) &&
                  2 * settings_.size() == factors_.size() * Adapters::kSettings &&
                  (packings_.empty() || packings_.size() == kPackingSize * weights),
              "each of a layer's ", weights,
              " weights needs its place in each list of attachments");
  dtype_ = x.scalar_type();
  x_has_history_ = x.requires_grad();
  if (factors_.empty()) return;
  kept_.resize(weights + 1);
  bool drops = false, is_wider = false;
  for (size_t place = 0; place < factors_.size(); ++place) {
    const Tensor& own = factors_[place];
    TORCH_CHECK(own.defined() == factors_[place ^ 1].defined(), "an adapter needs both A and B");
    wanted_.push_back(own.defined() && own.requires_grad() && at::GradMode::is_enabled());
    if (!own.defined()) continue;
    drops |= settings_[place / 2 * Adapters::kSettings + Adapters::kDropout] > 0;
    is_wider |= own.scalar_type() != dtype_;
  }
  // Autocast would round dt too, and its users scale their loss for that.
  keeps_range_ =
      dtype_ == at::kHalf && is_wider && !at::autocast::is_autocast_enabled(x.device().type());
  // By an op of torch's, so that seeds, checkpoints and CUDA graphs treat it as any other draw.
  if (drops) kept_.back() = at::randint(INT64_MAX, {1}, x.options().dtype(at::kLong));
}

Tensor Attachments::as_matrix(size_t place, const Tensor& weight, const c10::SymInt& width) const {
  if (packings_.empty() || !packings_.at(place * kPackingSize).defined()) return weight;
  const Tensor bytes =
      weight.scalar_type() == at::kByte ? weight : weight.flatten().view(at::kByte);
  return bytes.reshape({-1, width.guard_int(__FILE__, __LINE__) / 2});
}

Tensors Attachments::dense(const Group& group, bool is_backward) const {
  Tensors matrices = group.matrices.vec();
  for (size_t i = 0; i < matrices.size() && !packings_.empty(); ++i) {
    const auto packing =
        at::TensorList(packings_).slice((group.first + i) * kPackingSize, kPackingSize);
    if (packing[0].defined()) matrices[i] = dequantized(matrices[i], packing, dtype_, is_backward);
  }
  return matrices;
}

bool Attachments::wants(size_t first, size_t count, size_t factor) const {
  for (size_t weight = first; weight < first + count && !wanted_.empty(); ++weight) {
    if (wanted_[2 * weight + factor]) return true;
  }
  return false;
}

bool Attachments::trains(size_t first, size_t count) const {
  return wants(first, count, 0) || wants(first, count, 1);
}

Addend Attachments::forward(const Group& group, const Tensor& x, bool in_steps) {
  const Adapted own(*this, group);
  if (own.places.empty()) return {};
  std::vector<int64_t> ends{0}, starts;
  for (const Tensor& matrix : group.matrices) ends.push_back(ends.back() + fixed_size(matrix, 0));
  for (size_t i = 0; i < own.places.size(); ++i) {
    starts.push_back(ends[own.places[i]]);
    TORCH_CHECK(starts[i] + fixed_size(own.b[i], 0) == ends[own.places[i] + 1],
                "an adapter's B of shape ", own.b[i].sym_sizes(), " does not suit its weight");
  }
  const Tensors found = adapters_forward(own.adapters, x, starts, ends.back(), in_steps);
  if (wants(group.first, group.matrices.size(), 1)) kept_[group.first] = found[0];
  return {found[0], found[1]};
}

Addend Attachments::backward(const Group& group, at::ArrayRef<Operand> grads, const Tensor& x,
                             bool wants_x) {
  const Adapted own(*this, group);
  const size_t first = group.first, count = group.matrices.size();
  if (own.places.empty() || !(wants_x || trains(first, count))) return {};
  const bool wants_b = wants(first, count, 1);
  // A second derivative goes through t, which must then be computed again.
  const bool needs_history =
      wants_b && at::GradMode::is_enabled() && (x.defined() || x_has_history_ || first > 0);
  TORCH_CHECK(!needs_history || x.defined(),
              "a fused adapter with a frozen A keeps no input, and so takes no create_graph=True. "
              "Pass optimize() lora=False");
  Tensors dy;
  for (const size_t place : own.places) dy.push_back(grads[place].columns);
  const Tensor t = std::exchange(kept_[first], {});
  const AdapterResults found = adapters_backward(
      own.adapters,
      {dy, needs_history || needs_input(first, count) ? x : Tensor(), wants_b ? t : Tensor()},
      wants_x, keeps_range_);
  for (size_t i = 0; i < own.places.size(); ++i) {
    const size_t place = 2 * (first + own.places[i]);
    if (wanted_[place]) gradients_[place] = found.da[i];
    if (wanted_[place + 1]) gradients_[place + 1] = found.db[i];
  }
  return {found.dt, found.factors, found.term};
}

Tensors Attachments::release_tensors() {
  Tensors all;
  for (Tensors* list : {&factors_, &packings_, &kept_}) {
    for (Tensor& own : *list) all.push_back(std::exchange(own, {}));
  }
  return all;
}

void Attachments::restore(Tensors& saved, std::vector<bool>& wanted) {
  for (Tensors* list : {&kept_, &packings_, &factors_}) {
    std::move(saved.end() - list->size(), saved.end(), list->begin());
    saved.resize(saved.size() - list->size());
  }
  wanted_.assign(wanted.end() - factors_.size(), wanted.end());
  wanted.resize(wanted.size() - factors_.size());
  gradients_.resize(factors_.size());
}

std::string Attachments::spelled() const {
  std::ostringstream text;
  text << std::hexfloat << at::ArrayRef(settings_) << packings_.size() << dtype_ << keeps_range_;
  return text.str();
}

}  // namespace cutlass_ops::layers
