// Routes torch's 8-bit products.
#include "binding/routing/routing.h"
#include "binding/routing/verdict.h"

namespace cutlass_ops {
namespace {

// torch's ScalingType.
enum Recipe { kTensor = 0, kRows = 1, kStrips = 4, kSquares = 5 };

void route_scaled(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack);

struct ScaledOverload : Override {
  using Override::Override;

  const int bias = place("bias"), out = place("out"), out_dtype = place("out_dtype");
  const int fast_sums = place("use_fast_accum"), scale_of_result = place("scale_result");
  const int contraction = place("contraction_dim"), offsets = place("offs");
  const int scales[2] = {place("scale_a"), place("scale_b")};
  const int recipes[2] = {place("recipe_a"), place("recipe_b")};
  const int swizzles[2] = {place("swizzle_a"), place("swizzle_b")};
};

const auto& overloads() {
  static const Overrides<ScaledOverload, route_scaled> all(
      {"_scaled_mm", "_scaled_mm.out", "_scaled_mm_v2", "_scaled_mm_v2.out", "_int_mm",
       "_int_mm.out", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"},
      __FILE__);
  return all;
}

// A scale of _scaled_mm_v2 as (M or N, K), if it has the shape that its recipe asks for.
OptionalTensor as_outer_by_k(const Tensor& scale, int64_t recipe, int64_t outer, int64_t k) {
  const int64_t blocks = ceil_div(k, kScaleBlock);
  const auto has_shape = [&](int64_t rows, int64_t cols) {
    return scale.sizes() == at::IntArrayRef{rows, cols};
  };
  if (recipe == kTensor && scale.numel() == 1) return scale.view({1, 1});
  if (recipe == kRows && scale.numel() == outer) return scale.reshape({outer, 1});
  if (recipe == kStrips && has_shape(outer, blocks)) return scale;
  if (recipe == kSquares && has_shape(round_up(blocks, 4), ceil_div(outer, kScaleBlock))) {
    return scale.narrow(0, 0, blocks).t();
  }
  return std::nullopt;
}

// Groups in M have a scale for each row of a, and for each column of each matrix of b.
OptionalTensor of_groups(const Tensor& scale, const Tensor& operand) {
  if (operand.dim() == 2 && scale.sizes() == at::IntArrayRef{operand.size(0)})
    return scale.unsqueeze(1);
  if (operand.dim() == 3 && scale.sizes() == at::IntArrayRef{operand.size(0), operand.size(2)})
    return scale.unsqueeze(1);
  return std::nullopt;
}

// Of a on side 0, and of b on side 1. Nothing if it is of another kind than ours.
OptionalTensor scale_of(const ScaledOverload& overload, at::ArrayRef<c10::IValue> values,
                        int side) {
  if (overload.scales[side] < 0) return std::nullopt;
  const c10::IValue& given = values[overload.scales[side]];
  const Tensor& operand = values[side].toTensor();
  if (given.isTensor())
    return overload.offsets < 0 ? given.toTensor() : of_groups(given.toTensor(), operand);
  const auto scales = given.toTensorList();
  const auto recipes = values[overload.recipes[side]].toIntVector();
  const auto swizzles = values[overload.swizzles[side]].toIntVector();
  if (scales.size() != 1 || recipes.size() != 1 ||
      std::any_of(swizzles.begin(), swizzles.end(), [](int64_t own) { return own != 0; })) {
    return std::nullopt;
  }
  if (overload.offsets >= 0)
    return recipes[0] == kRows ? of_groups(scales[0], operand) : std::nullopt;
  const OptionalTensor scale =
      as_outer_by_k(scales[0], recipes[0], operand.size(side), operand.size(!side));
  return scale && side == 1 ? scale->t() : scale;
}

void route_scaled(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
  ScaledOverload& overload = overloads()[op];
  const auto values = torch::jit::last(*stack, op.schema().arguments().size());
  const Tensor &a = values[0].toTensor(), &b = values[1].toTensor();
  const bool has_scales = overload.scales[0] >= 0;
  const bool has_groups = overload.offsets >= 0;
  const auto is_operand = [&](const Tensor& own) {
    return own.dim() == 2 || (has_groups && own.dim() == 3);
  };
  if (is_timed_by_tuner() || !is_operand(a) || !is_operand(b) ||
      a.is_floating_point() != has_scales) {
    return overload.call_covered(keys, stack);
  }
  const auto tensor_at = [&](int at) {
    return at < 0 ? OptionalTensor() : values[at].toOptional<Tensor>();
  };
  const OptionalTensor bias = tensor_at(overload.bias), out = tensor_at(overload.out);
  const OptionalTensor a_scale = scale_of(overload, values, 0),
                       b_scale = scale_of(overload, values, 1);
  const Scalar one = 1;
  const Scaled scales{a_scale, b_scale, has_scales && values[overload.fast_sums].toBool()};
  Arguments arguments{a, b, bias, one, one, at::kInt};
  arguments.scaled = &scales;
  const OptionalTensor offsets = tensor_at(overload.offsets);
  arguments.offsets = offsets ? &*offsets : nullptr;
  if (has_scales) {
    const ScalarType usual = has_groups ? at::kBFloat16 : out.value_or(a).scalar_type();
    arguments.out_dtype = values[overload.out_dtype].toOptional<ScalarType>().value_or(usual);
  }
  const bool is_unusual =
      tensor_at(overload.scale_of_result) || (bias && (has_groups || bias->dim() != 1)) ||
      (overload.contraction >= 0 && !values[overload.contraction].toIntList().empty());
  const Verdict verdict =
      c10::elementSize(arguments.result_dtype()) == 1 ? Verdict{"the menu has no FP8 results"}
      : has_groups && !(offsets && a.dim() == 2 && b.dim() == 3 && b.size(2) % 8 == 0)
          ? Verdict{"only groups of rows have scales that scaled_gemm takes"}
      : is_unusual || (has_scales && !(a_scale && b_scale))
          ? Verdict{"scaled_gemm has no such recipe or option"}
          : judge(arguments, out);
  follow(verdict, overload, arguments, out, keys, stack);
}

}  // namespace

void set_scaled_routing(bool on) { overloads().set_installed(on); }

}  // namespace cutlass_ops
