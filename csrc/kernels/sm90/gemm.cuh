// The launcher of our Hopper kernel: TMA loads, wgmma, warp specialization.
#pragma once

#include "cutlass/device_kernel.h"
#include "kernels/common/runtime.h"
#include "kernels/sm90/kernel.cuh"
#include "kernels/sm90/scheduler.cuh"
#include "kernels/sm90/store/store.cuh"

#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#error "wgmma kernels need sm_90a"
#endif

namespace cutlass_ops::sm90 {

template <class Row>
cudaError_t launch(const Launch& launch) {
  using Gemm =
      cutlass::gemm::kernel::GemmUniversal<Domain, Mainloop<Row>, Store<Row>, Scheduler<Row>>;
  constexpr int kSharedBytes = sizeof(typename Gemm::SharedStorage);
  static_assert(kSharedBytes <= Row::kSharedBytes);
  // A plan may lay its stages over both.
  static_assert(offsetof(typename Gemm::SharedStorage, store) ==
                sizeof(typename Mainloop<Row>::Stages));
  static_assert(sizeof(typename Store<Row>::Storage) == Row::kStagingBytes);

  typename Gemm::Params params;
  if (auto error = Mainloop<Row>::make_params(with_operands_in_windows(launch), params.mainloop))
    return error;
  if (auto error = Store<Row>::make_params(with_result_in_windows(launch), params.store))
    return error;
  params.scheduler = typename Scheduler<Row>::Params(launch);

  const auto [m, n] = launch.cluster;
  const int joined = launch.slices / launch.stored_slices();
  const Grid grid{dim3(params.scheduler.clusters * m, n, joined), Gemm::MaxThreadsPerBlock,
                  kSharedBytes, dim3(m, n, joined)};
  static DeviceFunction function(cutlass::device_kernel<Gemm>, kSharedBytes);
  return function.launch(grid, &params, launch.device, launch.stream);
}

}  // namespace cutlass_ops::sm90
