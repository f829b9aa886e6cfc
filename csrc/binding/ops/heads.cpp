#include "binding/ops/heads.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "binding/call/backends.h"
#include "binding/ops/node.h"
#include "binding/ops/norm.h"
#include "binding/ops/ops.h"

namespace cutlass_ops {
namespace {

Norm norm_of(const Heads& heads) { return {heads.eps, heads.offset, 1}; }

// The derivative is the transpose, in which the two sines of a pair trade places and signs.
Tensor rotated(const Heads& heads, const HeadsTensors& given, const Tensor& x, bool transposes) {
  const int64_t width = heads.rotary_width;
  const auto pairs_in = [&](const Tensor& own) {
    if (own.sym_size(-1) < width) return std::pair(own, own);
    return heads.is_interleaved
               ? std::pair(own.slice(-1, 0, width, 2), own.slice(-1, 1, width, 2))
               : std::pair(own.slice(-1, 0, width / 2), own.slice(-1, width / 2, width));
  };
  const auto [x1, x2] = pairs_in(widened(x));
  const auto [cos1, cos2] = pairs_in(given.cos);
  const auto [sin1, sin2] = pairs_in(given.sin);
  const Tensor y1 = x1.mul(cos1).add(x2.mul(transposes ? sin2 : sin1.neg())),
               y2 = x2.mul(cos2).add(x1.mul(transposes ? sin1.neg() : sin2));
  const Tensor turned = heads.is_interleaved ? at::stack({y1, y2}, -1) : at::cat({y1, y2}, -1);
  const Tensor whole = turned.reshape_symint({x.sym_size(0), x.sym_size(1), x.sym_size(2), width});
  return x.sym_size(3) == width ? whole : at::cat({whole, x.slice(-1, width)}, -1);
}

ScalarType dtype_of_part(const Heads& heads, size_t part, const Tensor& x, ScalarType dtype) {
  return heads.has(part, Heads::kNormalizes | Heads::kRotates) ? dtype : x.scalar_type();
}

Tensor new_part(const Heads& heads, size_t part, const Tensor& x, ScalarType dtype) {
  const c10::SymInt outer = x.sym_size(0), inner = x.sym_size(1), width = x.sym_size(3),
                    count = heads.counts[part];
  const bool is_heads_major = heads.has(part, Heads::kHeadsMajor);
  return x.new_empty_strided_symint({outer, inner, count, width},
                                    {inner * count * width, is_heads_major ? width : count * width,
                                     is_heads_major ? inner * width : width, 1},
                                    dtype_of_part(heads, part, x, dtype));
}

Tensors defined_among(Tensors tensors) {
  tensors.erase(
      std::remove_if(tensors.begin(), tensors.end(), [](auto& own) { return !own.defined(); }),
      tensors.end());
  return tensors;
}

OptionalTensors list_of(at::TensorList tensors) {
  OptionalTensors list;
  for (const Tensor& own : tensors) list.push_back(if_defined(own));
  return list;
}

// With kRuns off, these only allocate. Neither gives an undefined result.
template <bool kRuns>
Tensors heads_forward_op(const Tensor& x, const OptionalTensor& cos, const OptionalTensor& sin,
                         const OptionalTensors& gains, at::IntArrayRef counts,
                         at::IntArrayRef steps, int64_t rotary_width, bool is_interleaved,
                         double eps, double offset, ScalarType dtype) {
  const Heads heads{counts.vec(), steps.vec(), rotary_width, is_interleaved, eps, offset};
  const HeadsTensors given{x, cos.value_or(Tensor()), sin.value_or(Tensor()), tensors_in(gains)};
  Tensors results(heads.size());
  for (size_t i = 0; i < heads.size(); ++i) {
    if (!heads.shares(i)) results[i] = new_part(heads, i, x, dtype);
  }
  if (kRuns && x.is_cuda() && x.numel() > 0) {
    cuda::heads_forward(heads, given, results);
  } else if (kRuns) {
    const Tensors found = heads_in_steps(heads, given, dtype);
    for (size_t i = 0; i < heads.size(); ++i) {
      if (results[i].defined()) results[i].copy_(found[i]);
    }
  }
  return defined_among(results);
}

Tensors heads_backward_in_steps(const Heads& heads, const HeadsTensors& given, at::TensorList grads,
                                ScalarType dtype, bool wants_gains) {
  Tensors parts, results(1);
  for (size_t i = 0; i < heads.size(); ++i) {
    Tensor grad = heads.has(i, Heads::kRotates) ? rotated(heads, given, grads[i], true) : grads[i],
           dgain;
    if (heads.has(i, Heads::kNormalizes))
      std::tie(grad, dgain) =
          norm_gradients_in_steps(norm_of(heads), heads.part_of(given.x, i), given.gains[i], grad);
    if (wants_gains && dgain.defined()) results.push_back(dgain.to(given.gains[i].scalar_type()));
    parts.push_back(grad.to(dtype));
  }
  results[0] = at::cat(parts, 2).contiguous();
  return results;
}

template <bool kRuns>
Tensors heads_backward_op(at::TensorList grads, const OptionalTensor& x, const OptionalTensor& cos,
                          const OptionalTensor& sin, const OptionalTensors& gains,
                          at::IntArrayRef counts, at::IntArrayRef steps, int64_t rotary_width,
                          bool is_interleaved, double eps, double offset, ScalarType dtype,
                          bool wants_gains) {
  const Heads heads{counts.vec(), steps.vec(), rotary_width, is_interleaved, eps, offset};
  const HeadsTensors given{x.value_or(Tensor()), cos.value_or(Tensor()), sin.value_or(Tensor()),
                           tensors_in(gains)};
  const Tensor& first = grads[0];
  if (kRuns && (!first.is_cuda() || first.numel() == 0))
    return heads_backward_in_steps(heads, given, grads, dtype, wants_gains);
  Tensors results{first.new_empty_symint(
      {first.sym_size(0), first.sym_size(1), heads.first_of(heads.size()), first.sym_size(3)},
      dtype)};
  for (const Tensor& gain : given.gains)
    results.push_back(wants_gains && gain.defined() ? gain.new_empty_symint(gain.sym_sizes())
                                                    : Tensor());
  if (kRuns)
    cuda::heads_backward(heads, given, grads, results[0], at::TensorList(results).slice(1));
  return defined_among(results);
}

}  // namespace

Tensors heads_in_steps(const Heads& heads, const HeadsTensors& given, ScalarType dtype) {
  Tensors results;
  for (size_t i = 0; i < heads.size(); ++i) {
    Tensor part = heads.part_of(given.x, i);
    if (heads.has(i, Heads::kNormalizes))
      part = norm_in_steps(norm_of(heads), part, given.gains[i], {}, at::toOpMathType(dtype))[0];
    if (heads.has(i, Heads::kRotates)) part = rotated(heads, given, part, false);
    part = part.to(dtype_of_part(heads, i, given.x, dtype));
    const int64_t outer = heads.has(i, Heads::kHeadsMajor) ? 2 : 1;
    results.push_back(
        part.transpose(1, outer).clone(at::MemoryFormat::Contiguous).transpose(1, outer));
  }
  return results;
}

Tensors heads_forward(const Heads& heads, const HeadsTensors& given, ScalarType dtype) {
  static const auto op = op_named<decltype(heads_forward_op<true>)>("cutlass_ops::_heads_forward");
  Tensors results = op.call(given.x, if_defined(given.cos), if_defined(given.sin),
                            list_of(given.gains), heads.counts, heads.steps, heads.rotary_width,
                            heads.is_interleaved, heads.eps, heads.offset, dtype);
  for (size_t i = 0; i < heads.size(); ++i) {
    if (heads.shares(i)) results.insert(results.begin() + i, heads.part_of(given.x, i).detach());
  }
  return results;
}

Tensors heads_backward(const Heads& heads, const HeadsTensors& given, at::TensorList grads,
                       ScalarType dtype, bool wants_gains) {
  static const auto op =
      op_named<decltype(heads_backward_op<true>)>("cutlass_ops::_heads_backward");
  Tensors results =
      is_followed(grads)
          ? heads_backward_in_steps(heads, given, grads, dtype, wants_gains)
          : op.call(grads, if_defined(given.x), if_defined(given.cos), if_defined(given.sin),
                    list_of(given.gains), heads.counts, heads.steps, heads.rotary_width,
                    heads.is_interleaved, heads.eps, heads.offset, dtype, wants_gains);
  for (size_t i = 0; i < heads.size(); ++i) {
    if (!wants_gains || !given.gains[i].defined())
      results.insert(results.begin() + 1 + i, Tensor());
  }
  return results;
}

TORCH_LIBRARY_FRAGMENT(cutlass_ops, library) {
  const std::string shared =
      "Tensor? cos, Tensor? sin, Tensor?[] gains, int[] counts, int[] steps, int rotary_width, "
      "bool is_interleaved, float eps, float offset, ScalarType dtype";
  define_pass(library, "_heads_forward", "(Tensor x, " + shared + ") -> Tensor[]",
              TORCH_FN(heads_forward_op<true>), TORCH_FN(heads_forward_op<false>));
  define_pass(library, "_heads_backward",
              "(Tensor[] grads, Tensor? x, " + shared + ", bool wants_gains) -> Tensor[]",
              TORCH_FN(heads_backward_op<true>), TORCH_FN(heads_backward_op<false>));
}

}  // namespace cutlass_ops
