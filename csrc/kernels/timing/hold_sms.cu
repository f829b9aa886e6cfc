#include "kernels/timing/hold_sms.h"

namespace cutlass_ops {
namespace {

__global__ void wait_for_release(const Hold hold) {
  const long long start = clock64();
  while (*static_cast<volatile int*>(hold.signals) == 0) {
    if (clock64() - start > hold.most_cycles) return;
    __nanosleep(1000);
  }
  atomicAdd(hold.signals + 1, 1);
}

}  // namespace

cudaError_t hold_sms(int count, int shared_bytes, const Hold& hold, cudaStream_t stream) {
  if (auto error = cudaFuncSetAttribute(
          wait_for_release, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes)) {
    return error;
  }
  wait_for_release<<<count, 1, shared_bytes, stream>>>(hold);
  return cudaGetLastError();
}

}  // namespace cutlass_ops
