#include "kernels/timing/hold_sms.h"

#include <c10/cuda/CUDAGuard.h>

#include "binding/call/backends.h"

namespace cutlass_ops::cuda {

void hold_sms(int count, const Tensor& signals, double most_seconds) {
  TORCH_CHECK(signals.is_cuda() && signals.is_contiguous() && signals.numel() == 2,
              "the signals must be two integers on the GPU");
  const c10::cuda::CUDAGuard guard(signals.device());
  const Device& device = whole_device(signals.get_device());
  TORCH_CHECK(count >= 1 && count < device.sm_count, "this GPU has ", device.sm_count,
              " SMs, so it cannot work beside ", count, " that are held");
  // 120 KB of Hopper's 227.
  const int shared_bytes = device.shared_bytes / 227 * 120;
  const Hold hold{signals.data_ptr<int>(), std::llround(most_seconds * 1e6 * device.cycles_per_us)};
  C10_CUDA_CHECK(
      cutlass_ops::hold_sms(count, shared_bytes, hold, c10::cuda::getCurrentCUDAStream()));
}

}  // namespace cutlass_ops::cuda
