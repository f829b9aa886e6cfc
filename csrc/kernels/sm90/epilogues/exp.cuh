// The terms of a softmax, and their sum over each row of a tile. passes/softmax.cu finishes it.
#pragma once

#include "kernels/sm90/epilogues/terms.cuh"
#include "spec/exp.cuh"

namespace cutlass_ops::epilogues {

template <Activation kCap>
class Exp : public spec::Exp {
 public:
  template <class T, int kCount>
  __device__ __forceinline__ void begin_row(float (&values)[kCount], int first, int n, In in) {
    terms_.template begin_row<T>(values, first, n, in, [](bool) {});
  }

  __device__ Out operator()(float logit, In in) {
    return {terms_.add(logit) * terms_.slope(logit, in)};
  }
  __device__ TileOut end_row() const { return {terms_.shift(), terms_.sum()}; }

 private:
  Terms<kCap> terms_;
};

}  // namespace cutlass_ops::epilogues
