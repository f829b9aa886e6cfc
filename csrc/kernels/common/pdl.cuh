// Programmatic dependent launch: a kernel's start-up overlaps the end of the kernel before it.
#pragma once

namespace cutlass_ops {

__device__ __forceinline__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The compiler moves arithmetic behind a wait, but not that of its condition. One of the values
// must not be zero.
template <class... Values>
__device__ __forceinline__ void wait_once_computed(Values... values) {
  if ((uintptr_t(values) | ...)) wait_for_earlier_kernels();
}

// The next kernel may start once every block has called this or ended. Most kernels call it late:
// blocks that start early would crowd onto the few SMs that have room.
__device__ __forceinline__ void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace cutlass_ops
