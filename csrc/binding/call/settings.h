// The settings of torch and NVIDIA that cuBLAS calls obey, and our own. Each is read on every call,
// since it may change between any two.
#pragma once

#include <c10/core/ScalarType.h>

namespace cutlass_ops::settings {

// Whether torch's float32 products may use TF32.
bool allows_tf32();

// NVIDIA_TF32_OVERRIDE=0, which outranks whatever a program asks for.
bool bans_tf32();

bool forbids_split_k(c10::ScalarType dtype);

bool allows_float16_sums();

// For the whole process.
void set_batch_invariant(bool on);
void set_reserved_sms(int count);
void set_dependent_launch(bool on);

bool is_batch_invariant();

// The reserved ones, or torch's carve-out if it is larger.
int sms_to_leave_free();

}  // namespace cutlass_ops::settings
