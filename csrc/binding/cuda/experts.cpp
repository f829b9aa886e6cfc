// The passes of experts. Their Python ops have checked the tensors.
#include "kernels/passes/experts.h"

#include "binding/call/backends.h"
#include "binding/call/fusion.h"
#include "binding/cuda/pass_launch.h"
#include "kernels/passes/gate.h"

namespace cutlass_ops::cuda {

void apply_gate(const Tensor& preactivations, const OptionalTensor& grad, const Tensor& result,
                const std::string& activation, bool squares, int layout,
                const std::array<float, 4>& numbers, bool cuts_at_a_limit) {
  if (result.numel() == 0) return;
  PassLaunch launch(result);
  const GateJob job{launch.rows(preactivations),
                    view_at(result),
                    launch.rows(grad.value_or(Tensor())),
                    result.size(0),
                    int(grad.value_or(result).size(1)),
                    GateLayout(layout),
                    epilogue_named("gate", activation).activation,
                    squares,
                    numbers[0],
                    numbers[1],
                    numbers[2],
                    numbers[3],
                    cuts_at_a_limit};
  C10_CUDA_CHECK(cutlass_ops::apply_gate(job, launch.device, launch.stream));
}

bool sort_slots(const Tensor& ids, int step, const std::array<Tensor, 4>& results) {
  const auto& [offsets, slots, places, tokens] = results;
  const int64_t experts = offsets.numel();
  if (ids.numel() == 0 || experts == 0 || experts > SlotSort::kMostExperts) return false;
  TORCH_CHECK(slots.numel() <= kMaxExtent, "experts: the tokens may have ", kMaxExtent,
              " choices in all, not ", ids.numel());
  const auto data = [](const Tensor& own) { return own.mutable_data_ptr<int32_t>(); };
  SlotSort job{ids.const_data_ptr<int64_t>(),
               int(ids.numel()),
               int(ids.size(1)),
               int(experts),
               step,
               data(offsets),
               data(places),
               data(slots),
               data(tokens),
               int(slots.numel())};
  const Tensor scratch =
      job.blocks() > 1 ? offsets.new_empty({job.blocks(), experts + 1}) : offsets;
  job.scratch = data(scratch);
  const PassLaunch launch(ids);
  C10_CUDA_CHECK(cutlass_ops::sort_slots(job, launch.device, launch.stream));
  return true;
}

Tensor slot_dots(const Tensor& left, const Tensor& right, const Tensor& places,
                 bool left_is_of_tokens) {
  const Tensor dots = places.new_empty(places.sizes(), at::kFloat);
  if (dots.numel() == 0) return dots;
  PassLaunch launch(dots);
  const SlotDots job{launch.rows(left),
                     launch.rows(right),
                     left_is_of_tokens ? int(places.size(1)) : 0,
                     places.const_data_ptr<int32_t>(),
                     places.numel(),
                     int(left.size(1)),
                     dots.mutable_data_ptr<float>()};
  C10_CUDA_CHECK(cutlass_ops::slot_dots(job, launch.device, launch.stream));
  return dots;
}

}  // namespace cutlass_ops::cuda
