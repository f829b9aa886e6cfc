#include "kernels/occupancy.h"

namespace cutlass_ops {
namespace {

__global__ void placeholder() {}

}  // namespace

int clustered_sms(int cluster_size, int sm_count, int shared_bytes) {
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {unsigned(cluster_size), 1, 1};
  const cudaLaunchConfig_t config{cluster_size, 32, size_t(shared_bytes), nullptr, &cluster, 1};
  int clusters = 0;
  if (cudaFuncSetAttribute(placeholder, cudaFuncAttributeMaxDynamicSharedMemorySize,
                           shared_bytes) ||
      cudaOccupancyMaxActiveClusters(&clusters, placeholder, &config)) {
    // The build has no code for this GPU, which selection reports in better words.
    cudaGetLastError();
    return sm_count;
  }
  return clusters * cluster_size;
}

}  // namespace cutlass_ops
