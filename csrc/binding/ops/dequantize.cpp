// A 4-bit weight in the dtype of a product. kernels/passes/dequantize.h has the format.
#include <ATen/ops/stack.h>

#include "binding/call/backends.h"
#include "binding/ops/adapters.h"
#include "binding/ops/ops.h"

namespace cutlass_ops {
namespace {

void check_packing(const Tensor& codes, at::TensorList packing) {
  const bool is_nested = packing.size() == kPackingSize;
  TORCH_CHECK(codes.dim() == 2 && codes.scalar_type() == at::kByte &&
                  (is_nested || packing.size() == kScaleLevels),
              "a 4-bit weight is a matrix of bytes, with levels and scales");
  const int64_t values = 2 * fixed_size(codes, 0) * fixed_size(codes, 1);
  const int64_t blocks = packing[kScales].sym_numel().guard_int(__FILE__, __LINE__);
  const int64_t block = blocks ? values / blocks : 0;
  TORCH_CHECK(block >= 8 && block * blocks == values && (block & (block - 1)) == 0,
              "a 4-bit weight of ", values, " values cannot have ", blocks, " scales");
  const int64_t sizes[] = {16, blocks, 256, ceil_div(blocks, kScalesInOuterBlock), 1};
  for (size_t place = 0; place < packing.size(); ++place) {
    const Tensor& own = packing[place];
    const ScalarType dtype = is_nested && place == kScales ? at::kByte : at::kFloat;
    check_placed("a 4-bit weight: ", "a part of its state", own, codes);
    TORCH_CHECK(own.sym_numel() == sizes[place] && own.scalar_type() == dtype,
                "a 4-bit weight: part ", place, " of its state must have ", sizes[place],
                " values of ", spell(dtype));
  }
}

Tensor dequantized_in_steps(const Tensor& codes, at::TensorList packing) {
  Tensor scales = packing[kScales].flatten();
  if (packing.size() == kPackingSize) {
    const Tensor outer = packing[kOuterScales].repeat_interleave(kScalesInOuterBlock);
    scales = packing[kScaleLevels].take(scales.to(at::kLong));
    scales = scales.mul(outer.narrow(0, 0, scales.size(0))).add(packing[kOffset]);
  }
  const Tensor pairs = at::stack({codes.bitwise_right_shift(4), codes.bitwise_and(15)}, -1);
  const Tensor levels = packing[kLevels].take(pairs.to(at::kLong)).view({scales.size(0), -1});
  return levels.mul(scales.unsqueeze(1)).view({codes.size(0), -1});
}

// `is_backward` only keeps a compiler from taking the forward pass's result, and so saving it.
template <bool kRuns>
Tensor dequantize_op(const Tensor& codes, at::TensorList packing, ScalarType dtype, bool) {
  check_packing(codes, packing);
  if (kRuns && (!on_gpu(codes) || c10::elementSize(dtype) != 2))
    return dequantized_in_steps(codes, packing).to(dtype);
  const Tensor result = codes.new_empty_symint({codes.sym_size(0), codes.sym_size(1) * 2}, dtype);
  if (!kRuns) return result;
  Tensors parts;
  for (const Tensor& own : packing) parts.push_back(own.contiguous());
  const bool is_readable = codes.is_contiguous() && address_of(codes) % sizeof(uint32_t) == 0;
  cuda::dequantize_into(is_readable ? codes : codes.clone(at::MemoryFormat::Contiguous), parts,
                        result);
  return result;
}

}  // namespace

Tensor dequantized(const Tensor& codes, at::TensorList packing, ScalarType dtype,
                   bool is_backward) {
  static const auto op = op_named<decltype(dequantize_op<true>)>("cutlass_ops::_dequantize");
  return op.call(codes, packing.back().defined() ? packing : packing.slice(0, kScaleLevels), dtype,
                 is_backward);
}

TORCH_LIBRARY_FRAGMENT(cutlass_ops, library) {
  define_pass(library, "_dequantize",
              "(Tensor codes, Tensor[] packing, ScalarType dtype, bool is_backward) -> Tensor",
              TORCH_FN(dequantize_op<true>), TORCH_FN(dequantize_op<false>));
}

}  // namespace cutlass_ops
