// The GPU as the current stream has it.
#include <c10/cuda/CUDAStream.h>

#include <map>
#include <mutex>

#include "binding/call/backends.h"
#include "binding/call/settings.h"
#include "kernels/occupancy.h"
#include "kernels/tile_counters.h"

namespace cutlass_ops::cuda {
namespace {

Device described(int index) {
  cudaDeviceProp card;
  C10_CUDA_CHECK(cudaGetDeviceProperties(&card, index));
  int kilohertz = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, index));
  // Two transfers in each cycle.
  const double peak = 2e-3 * kilohertz * card.memoryBusWidth / 8;
  Device device = real_device(card.name, 10 * card.major + card.minor, card.multiProcessorCount,
                              card.sharedMemPerBlockOptin, card.l2CacheSize,
                              peak > 0 ? std::optional(peak) : std::nullopt);
  if (device.arch == 90) {
    device.sms_in_fours = clustered_sms(index, 4, device.sm_count, device.shared_bytes);
    device.sms_in_eights = clustered_sms(index, 8, device.sm_count, device.shared_bytes);
  }
  return device;
}

}  // namespace

const Device& whole_device(int index) {
  static struct {
    std::once_flag known;
    Device device;
  } devices[C10_COMPILE_TIME_MAX_GPUS];
  TORCH_CHECK(index >= 0 && index < C10_COMPILE_TIME_MAX_GPUS, "gemm: there is no GPU ", index);
  std::call_once(devices[index].known, [index] { devices[index].device = described(index); });
  return devices[index].device;
}

const Device& current_share(int index) {
  const Device& whole = whole_device(index);
  const std::optional<SmShare> green = green_share(c10::cuda::getCurrentCUDAStream(index));
  const int spared = settings::sms_to_leave_free();
  if (!green && spared == 0) return whole;
  TORCH_CHECK(spared < whole.sm_count, "gemm: reserved_sms or torch's carve-out is ", spared,
              ", which leaves none of this GPU's ", whole.sm_count, " SMs");
  const SmShare stream = green.value_or(SmShare{whole.sm_count, whole.largest_cluster});
  const int sm_count = std::min(stream.sm_count, whole.sm_count - spared);

  // Never freed, since plan caches know a device by its address.
  static auto& shares = *new std::map<std::tuple<int, int, int>, Device>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const Device share = share_of(whole, sm_count, stream.largest_cluster);
  return shares.try_emplace({index, sm_count, stream.largest_cluster}, share).first->second;
}

int free_tile_counters(int index) { return cutlass_ops::free_tile_counters(index); }

}  // namespace cutlass_ops::cuda
