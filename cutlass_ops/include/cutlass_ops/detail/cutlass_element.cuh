// CUDA's element types, as CUTLASS spells them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "cutlass/numeric_types.h"

namespace cutlass_ops::detail {

template <class T>
using CutlassElement = std::conditional_t<
    std::is_same_v<T, __half>, cutlass::half_t,
    std::conditional_t<std::is_same_v<T, __nv_bfloat16>, cutlass::bfloat16_t, T>>;

}  // namespace cutlass_ops::detail
