// The one table of element types. csrc/menu/row.py reads it too.
#pragma once

// The short name, which kernels also give the C++ type; torch's name; bytes; the type in which
// slices of K are added up. gemm takes the first list.
#define CUTLASS_OPS_GEMM_DTYPES(X) \
  X(f16, "float16", 2, f32)        \
  X(bf16, "bfloat16", 2, f32)      \
  X(f32, "float32", 4, f32)        \
  X(f64, "float64", 8, f64)
#define CUTLASS_OPS_DTYPES(X)      \
  CUTLASS_OPS_GEMM_DTYPES(X)       \
  X(e4m3, "float8_e4m3fn", 1, f32) \
  X(e5m2, "float8_e5m2", 1, f32)   \
  X(i8, "int8", 1, f32)            \
  X(i32, "int32", 4, i32)

namespace cutlass_ops {

#define CUTLASS_OPS_NAME(dtype, ...) dtype,
enum class DType { CUTLASS_OPS_DTYPES(CUTLASS_OPS_NAME) };
#undef CUTLASS_OPS_NAME

struct DTypeTraits {
  DType dtype;
  const char* name;
  int size;
  DType accumulator;
};

#define CUTLASS_OPS_TRAITS(dtype, name, size, sum) {DType::dtype, name, size, DType::sum},
constexpr DTypeTraits kDTypes[] = {CUTLASS_OPS_DTYPES(CUTLASS_OPS_TRAITS)};
#undef CUTLASS_OPS_TRAITS

constexpr const char* name_of(DType dtype) { return kDTypes[int(dtype)].name; }

constexpr int size_of(DType dtype) { return kDTypes[int(dtype)].size; }

constexpr bool suits_gemm(DType dtype) { return dtype <= DType::f64; }

constexpr DType accumulator_of(DType dtype) { return kDTypes[int(dtype)].accumulator; }

}  // namespace cutlass_ops
