// Stands in for binding/cuda in a build with no kernels.
#include "binding/call/backends.h"

namespace cutlass_ops::cuda {
namespace {

[[noreturn]] void refuse() {
  TORCH_CHECK(false,
              "gemm: cutlass_ops was built for the CPU only. Rebuild in the source folder, with "
              "CUTLASS_OPS_KERNELS unset: pip install --force-reinstall --no-deps .");
}

}  // namespace

Ran gemm(const Arguments&, at::IntArrayRef) { refuse(); }

Ran gemm_into(const Arguments&, const Tensor&, const Plan*) { refuse(); }

bool add_in_place(const Arguments&, const Tensor&) { refuse(); }

RanFused fuse_into(const Arguments&, at::TensorList, const Plan*, bool) { refuse(); }

Tensors exponentiate(const Arguments&, const OptionalTensor&, const OptionalTensor&, float, float) {
  refuse();
}

Tensor diverge(const Tensor&, const Tensor&, const std::array<float, 5>&, const OptionalTensor&,
               const OptionalTensor&, const OptionalTensor&) {
  refuse();
}

bool sum_rows(const Tensor&, const OptionalTensor&, const OptionalTensor&, const Tensor&) {
  refuse();
}

bool has_block_passes(int) { return false; }

void norm_forward(const Norm&, const Tensor&, const Tensor&, const Tensor&, const Tensor&,
                  const Tensor&, bool) {
  refuse();
}

void norm_backward(const Norm&, const NormGrads&, const Tensor&, const Tensor&, const Tensor&) {
  refuse();
}

void heads_forward(const Heads&, const HeadsTensors&, at::TensorList) { refuse(); }

void heads_backward(const Heads&, const HeadsTensors&, at::TensorList, const Tensor&,
                    at::TensorList) {
  refuse();
}

void adapters_forward(const Adapters&, const Tensor&, at::IntArrayRef, const Tensor&,
                      const Tensor&) {
  refuse();
}

void adapters_backward(const Adapters&, const AdapterGrads&, const AdapterResults&) { refuse(); }

void drop_into(const Tensor&, const Tensor&, double, int64_t, const Tensor&) { refuse(); }

void dequantize_into(const Tensor&, at::TensorList, const Tensor&) { refuse(); }

Tensor without_ignored(const Tensor&, const Tensor&, int64_t) { refuse(); }

void balance_terms(const Tensor&, const Tensor&, const Tensor&, const OptionalTensor&) { refuse(); }

void quantize(const std::vector<Tensor>&, const std::optional<std::string>&,
              const std::vector<std::optional<QuantizedTensors>>&, const OptionalTensor&, bool,
              const Weighting&) {
  refuse();
}

void apply_gate(const Tensor&, const OptionalTensor&, const Tensor&, const std::string&, bool, int,
                const std::array<float, 4>&, bool) {
  refuse();
}

bool sort_slots(const Tensor&, int, const std::array<Tensor, 4>&) { refuse(); }

Tensor slot_dots(const Tensor&, const Tensor&, const Tensor&, bool) { refuse(); }

int free_tile_counters(int) { refuse(); }

Tensor wmma_baseline(const Arguments&) { refuse(); }

void hold_sms(int, const Tensor&, double) { refuse(); }

const Device& whole_device(int) { refuse(); }

const Device& current_share(int) { refuse(); }

}  // namespace cutlass_ops::cuda
