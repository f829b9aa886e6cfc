// A thread takes a run of hidden values.
#include "kernels/common/activation.cuh"
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/passes/gate.h"
#include "kernels/passes/run.cuh"

namespace cutlass_ops {
namespace {

constexpr int kThreads = 256;

struct Params : GateJob {
  float inverse_alpha;
};

// Forward, the hidden value takes the gate's place. Backward, each gets its gradient.
template <Activation kActivation, bool kBackward>
__device__ __forceinline__ void through_gate(const Params& p, float& gate, float& up, float grad) {
  // Comparisons keep NaN, which fminf would drop.
  const auto cuts = [&](float value, float limit) {
    return value > limit || (kBackward && p.cuts_at_a_limit && value == limit);
  };
  const bool cuts_gate = cuts(gate, p.gate_limit), cuts_up = cuts(fabsf(up), p.up_limit);
  const float input = p.alpha * (cuts_gate ? p.gate_limit : gate);
  const float factor = p.layout == GateLayout::no_gate
                           ? 1
                           : (cuts_up ? copysignf(p.up_limit, up) : up) + p.up_offset;
  const float root = activate<kActivation>(input) * p.inverse_alpha,
              value = p.squares ? root * root : root;
  if constexpr (kBackward) {
    gate = cuts_gate
               ? 0
               : backpropagate<kActivation>(grad * factor * (p.squares ? 2 * root : 1), input);
    up = cuts_up ? 0 : grad * value;
  } else {
    gate = value * factor;
  }
}

template <class T, bool kBackward>
__global__ void __launch_bounds__(kThreads) gate_runs(const __grid_constant__ Params p) {
  using Narrow = Run<T, Bits::narrow>;
  const int64_t run = int64_t(blockIdx.x) * kThreads + threadIdx.x,
                row = run / (p.hidden / kRunLength);
  const int64_t col = run * kRunLength - row * p.hidden;
  const bool is_interleaved = p.layout == GateLayout::interleaved,
             has_up = p.layout != GateLayout::no_gate;
  const int64_t cols[] = {col << is_interleaved,
                          is_interleaved ? 2 * col + kRunLength : p.hidden + col};
  wait_for_earlier_kernels();
  launch_dependents();
  if (row >= p.rows) return;
  Narrow loaded[2], loaded_grad;
  loaded[0].load(p.preactivations, row * p.preactivations.row_stride + cols[0]);
  if (has_up) loaded[1].load(p.preactivations, row * p.preactivations.row_stride + cols[1]);
  if (kBackward) loaded_grad.load(p.grad, row * p.grad.row_stride + col);

  Floats runs[] = {loaded[0].widened(p.preactivations), loaded[1].widened(p.preactivations)};
  const Floats grad = loaded_grad.widened(p.grad);
  const auto paired = [&](int index) -> float& {
    return runs[index / kRunLength].values[index % kRunLength];
  };
  Floats gate = runs[0], up = runs[1];
#pragma unroll
  for (int i = 0; i < kRunLength; ++i) {
    if (is_interleaved) gate.values[i] = paired(2 * i), up.values[i] = paired(2 * i + 1);
  }
  ActivationList<Activation::relu, Activation::gelu, Activation::gelu_tanh, Activation::silu>::with(
      p.activation, [&](auto activation) {
#pragma unroll
        for (int i = 0; i < kRunLength; ++i)
          through_gate<activation, kBackward>(p, gate.values[i], up.values[i], grad.values[i]);
      });
  if constexpr (!kBackward) {
    Narrow::store(p.result, row * p.result.row_stride + col, gate);
  } else {
    runs[0] = gate, runs[1] = up;
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      if (is_interleaved) paired(2 * i) = gate.values[i], paired(2 * i + 1) = up.values[i];
    }
    Narrow::store(p.result, row * p.result.row_stride + cols[0], runs[0]);
    if (has_up) Narrow::store(p.result, row * p.result.row_stride + cols[1], runs[1]);
  }
}

}  // namespace

cudaError_t apply_gate(const GateJob& job, int device, cudaStream_t stream) {
  static DeviceFunction functions[][2] = {{gate_runs<f16, false>, gate_runs<bf16, false>},
                                          {gate_runs<f16, true>, gate_runs<bf16, true>}};
  const Params params{job, 1 / job.alpha};
  const Grid grid{unsigned(ceil_div(job.rows * (job.hidden / kRunLength), kThreads)), kThreads};
  return functions[job.grad.data != nullptr][job.result.dtype == DType::bf16].launch(
      grid, &params, device, stream);
}

}  // namespace cutlass_ops
