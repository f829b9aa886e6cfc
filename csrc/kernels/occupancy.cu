#include "kernels/occupancy.h"

#include <algorithm>

#include "cutlass_ops/detail/driver.cuh"
#include "kernels/primary_context.h"

namespace cutlass_ops {
namespace {

__global__ void placeholder() {}

int clustered_sms_of_context(int cluster_size, int sm_count, int shared_bytes) {
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {unsigned(cluster_size), 1, 1};
  const cudaLaunchConfig_t config{cluster_size, 32, size_t(shared_bytes), nullptr, &cluster, 1};
  int clusters = 0;
  if (cudaFuncSetAttribute(placeholder, cudaFuncAttributeMaxDynamicSharedMemorySize,
                           shared_bytes) ||
      cudaOccupancyMaxActiveClusters(&clusters, placeholder, &config)) {
    // The build has no code for this GPU, which selection reports in better words.
    return sm_count;
  }
  return clusters * cluster_size;
}

}  // namespace

int clustered_sms(int device, int cluster_size, int sm_count, int shared_bytes) {
  int sms = sm_count;
  in_primary_context(device,
                     [&] { sms = clustered_sms_of_context(cluster_size, sm_count, shared_bytes); });
  return sms;
}

std::optional<SmShare> green_share([[maybe_unused]] cudaStream_t stream) {
#if CUDA_VERSION >= 12040
  static const auto context_of = CUTLASS_OPS_DRIVER(cuStreamGetGreenCtx, 12040);
  static const auto resource_of = CUTLASS_OPS_DRIVER(cuGreenCtxGetDevResource, 12040);
  CUgreenCtx context = nullptr;
  // It fails for the default stream of a thread with no context yet, which gets the primary one.
  if (!context_of || context_of(stream, &context) || !context) return std::nullopt;
  CUdevResource resource{};
  if (resource_of(context, &resource, CU_DEV_RESOURCE_TYPE_SM)) return std::nullopt;
  SmShare share{int(resource.sm.smCount), 1};
#if CUDA_VERSION >= 13000
  share.largest_cluster = std::max<int>(1, resource.sm.smCoscheduledAlignment);
#endif
  return share;
#else
  return std::nullopt;
#endif
}

}  // namespace cutlass_ops
