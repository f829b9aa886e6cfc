// Copies from global to shared memory: asynchronous from sm80 on, and plain before.
#pragma once

#include <cstdint>

namespace cutlass_ops::detail {

// Both addresses are multiples of 16.
__device__ __forceinline__ void copy_vector(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(
                   uint32_t(__cvta_generic_to_shared(shared))),
               "l"(global)
               : "memory");
#else
  *static_cast<uint4*>(shared) = *static_cast<const uint4*>(global);
#endif
}

// Reads only `bytes`; the rest of the vector becomes zero. Unless `bytes` is 0, compute-sanitizer
// counts all 16 as read, so they must lie inside the operand. `cached` goes through L1, for what
// every block reads: they would queue for its few lines of L2.
__device__ __forceinline__ void copy_vector(void* shared, const void* global, int bytes,
                                            [[maybe_unused]] bool cached = false) {
#if __CUDA_ARCH__ >= 800
  const uint32_t target = __cvta_generic_to_shared(shared);
  if (cached) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(global),
                 "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(global),
                 "r"(bytes)
                 : "memory");
  }
#else
  if (bytes == 16) return copy_vector(shared, global);
  for (int i = 0; i < 8; ++i) {
    static_cast<uint16_t*>(shared)[i] = 2 * i < bytes ? static_cast<const uint16_t*>(global)[i] : 0;
  }
#endif
}

// An element, or a zero if it is not `inside`.
template <class T>
__device__ __forceinline__ void copy_element(T* shared, const T* global, bool inside) {
  static_assert(sizeof(T) >= 4, "asynchronous copies start at 4 bytes");
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(
                   uint32_t(__cvta_generic_to_shared(shared))),
               "l"(global), "n"(sizeof(T)), "r"(inside ? int(sizeof(T)) : 0)
               : "memory");
#else
  *shared = inside ? *global : T(0);
#endif
}

__device__ __forceinline__ void close_copy_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the latest kPending.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

__device__ __forceinline__ void finish_copies() {
  close_copy_group();
  wait_for_copies<0>();
}

}  // namespace cutlass_ops::detail
