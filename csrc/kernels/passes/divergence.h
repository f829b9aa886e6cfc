// The divergence of a student's distribution from a teacher's, from both heads' float32 sums.
#pragma once

#include "kernels/common/launch.h"

namespace cutlass_ops {

// With beta 0 it is KL(teacher, student), and with 1 the reverse. Between them it is
// beta * KL(teacher, m) + (1 - beta) * KL(student, m), where m = (1 - beta) * student + beta *
// teacher. Each matrix has rows of whole aligned runs of four.
struct Divergence {
  struct Head {
    View sums;
    float scale, cap;
  };

  Head student, teacher;
  float beta;
  int rows, cols;
  const int32_t* bound;    // as in core/bound.h, or null
  const float* row_grads;  // of the losses, or null for 1
  View gradient;           // 16-bit, of the student's sums. It may have no data
  float *losses, *entropies;
};

cudaError_t diverge(const Divergence& job, int device, cudaStream_t stream);

}  // namespace cutlass_ops
