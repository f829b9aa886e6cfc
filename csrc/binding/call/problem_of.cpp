// Turns checked arguments and the settings into what selection takes.
#include <c10/util/strides.h>
#include <torch/csrc/jit/frontend/edit_distance.h>

#include "binding/call/arguments.h"
#include "binding/call/fusion.h"
#include "binding/call/groups.h"
#include "binding/call/scales.h"
#include "binding/call/settings.h"

namespace cutlass_ops {

namespace {

constexpr size_t kLongestName = 100;

// By its storage, since all meta tensors have one address.
bool is_transpose(const Tensor& a, const Tensor& b) {
  if (!a.is_alias_of(b) || a.storage_offset() != b.storage_offset() || a.dim() != b.dim())
    return false;
  for (int64_t dim = -a.dim(); dim < 0; ++dim) {
    const int64_t other = dim < -2 ? dim : -3 - dim;
    if (a.size(dim) != b.size(other) || (a.size(dim) > 1 && a.stride(dim) != b.stride(other)))
      return false;
  }
  return true;
}

Precision precision_of(const Arguments& arguments, const Request& request) {
  if (arguments.a.scalar_type() != at::kFloat) return Precision::ieee;
  if (request.kernel) {
    return arguments.precision ? precision_named(*arguments.precision) : request.kernel->precision;
  }
  const Precision allowed = arguments.precision       ? precision_named(*arguments.precision)
                            : settings::allows_tf32() ? Precision::tf32
                                                      : Precision::ieee;
  return allowed != Precision::ieee && settings::bans_tf32() ? Precision::ieee : allowed;
}

Problem problem_into(const Arguments& arguments, const Request& request, const Strided& result) {
  const Fusion* const fusion = arguments.fusion;
  const Tensor* const read = arguments.reads_c() ? &*arguments.c
                             : fusion            ? first_element_input(*fusion)
                                                 : nullptr;
  const auto c = read ? std::optional(strided(*read)) : std::nullopt;
  const Strided a = strided(arguments.a), b = strided(arguments.b);
  const bool symmetric = !fusion && !arguments.scaled && is_transpose(arguments.a, arguments.b) &&
                         arguments.a.size(-2) > 1;
  Problem problem = arguments.offsets ? describe_groups(arguments, a, b, c, result)
                                      : describe(a, b, c, result, precision_of(arguments, request),
                                                 Grouped::no, symmetric);
  if (fusion) describe_fusion(arguments, result, problem);
  problem.bounded = arguments.bounded;
  if (arguments.scaled) {
    problem.a_scaling = ScaleMatrix::of_a(arguments).scaling();
    problem.b_scaling = ScaleMatrix::of_b(arguments).scaling();
  }
  if (!arguments.reads_factors()) problem.k = 0;
  return problem;
}

const char* nearest_name(const Menu& menu, const std::string& name) {
  const auto distance = [&](const Kernel& kernel) {
    return torch::jit::ComputeEditDistance(name.c_str(), kernel.name, /*maxEditDistance=*/0);
  };
  const auto is_nearer = [&](const Kernel& x, const Kernel& y) {
    return distance(x) < distance(y);
  };
  return std::min_element(menu.kernels.begin(), menu.kernels.end(), is_nearer)->name;
}

}  // namespace

Problem problem_of(const Arguments& arguments, const Request& request, const Tensor& result) {
  return problem_into(arguments, request, strided(result));
}

Problem problem_of(const Arguments& arguments, const Request& request, at::IntArrayRef shape) {
  at::DimVector padded(shape.begin(), shape.end());
  if (arguments.fusion && arguments.fusion->epilogue.spec().pads_rows) {
    padded.back() = round_up(shape.back(), kCacheLineBytes / arguments.a.element_size());
  }
  const at::DimVector strides = c10::contiguous_strides(padded);
  return problem_into(
      arguments, request,
      {shape.data(), strides.data(), int(shape.size()), 0, *dtype_of(arguments.result_dtype())});
}

Request request_of(const Arguments& arguments, const Menu& menu) {
  Request request{nullptr, arguments.split_k.value_or(0)};
  const ScalarType dtype = arguments.a.scalar_type();
  // Integers add up alike in any order, and their long sums need slices.
  request.whole_k = request.slices <= 1 && dtype != at::kChar &&
                    (settings::is_batch_invariant() || settings::forbids_split_k(dtype));
  if (!arguments.kernel) return request;
  request.kernel = menu.find(*arguments.kernel);
  TORCH_CHECK(request.kernel, "gemm: no kernel is named '", *arguments.kernel,
              "'. The nearest is '",
              nearest_name(menu, std::string(arguments.kernel->substr(0, kLongestName))),
              "', and cutlass_ops.kernels() lists them all");
  return request;
}

}  // namespace cutlass_ops
