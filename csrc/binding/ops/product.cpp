// The one op of every fused product, and the op that runs an epilogue's reference alone.
#include "binding/ops/product.h"

#include <ATen/OpMathType.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/cat.h>
#include <ATen/record_function.h>

#include "binding/call/backends.h"
#include "binding/call/fusion.h"
#include "binding/ops/node.h"
#include "binding/ops/ops.h"
#include "binding/ops/references.h"

namespace cutlass_ops {
namespace {

// Each tile of columns gathers its rows anew, with no multicast, so wider products take a copy.
// With as few rows as in decoding, the host binds the call, and the copy's launch counts for more.
int64_t most_columns_to_gather(int64_t rows) { return rows <= 128 ? 2047 : 640; }

// With `side_by_side`, all outputs are one tensor.
Tensors new_outputs(const Arguments& arguments, c10::SymDimVector shape, bool side_by_side) {
  const Epilogue& epilogue = arguments.fusion->epilogue;
  const Tensor& a = arguments.a;
  if (side_by_side) {
    shape.back() *= int64_t(epilogue.spec().outputs.size());
    return {a.new_empty_symint(shape, arguments.result_dtype())};
  }
  Tensors outputs;
  for (const auto& output : epilogue.spec().outputs) {
    if (output.kind == Field::row_sum) {
      outputs.push_back(a.new_empty_symint(c10::SymIntArrayRef(shape).slice(0, shape.size() - 1),
                                           at::toOpMathType(a.scalar_type())));
    } else if (is_stored(output, epilogue)) {
      outputs.push_back(a.new_empty_symint(shape, arguments.result_dtype()));
    }
  }
  return outputs;
}

Tensors joined(Tensors outputs, bool side_by_side) {
  return side_by_side ? Tensors{at::cat(outputs, -1)} : outputs;
}

Tensors unfused_outputs(const Arguments& arguments, const c10::SymDimVector&, bool side_by_side) {
  return joined(compute_in_steps(arguments), side_by_side);
}

Tensors outputs_on_device(const Arguments& arguments, const c10::SymDimVector& shape,
                          bool side_by_side) {
  const Fusion& fusion = *arguments.fusion;
  const Tensor& a = arguments.a;
  if (!on_gpu(a) || a.numel() == 0 || arguments.b.numel() == 0)
    return unfused_outputs(arguments, shape, side_by_side);
  const Tensor* const rows = arguments.rows_of_a;
  if (!rows ||
      shape.back() * fusion.epilogue.accumulators() <= most_columns_to_gather(rows->size(0))) {
    const Tensor whole = side_by_side ? new_outputs(arguments, shape, true)[0]
                                      : a.new_empty_symint(shape, arguments.result_dtype());
    auto [plan, outputs] =
        side_by_side
            ? cuda::fuse_into(arguments, whole.chunk(fusion.epilogue.spec().outputs.size(), -1))
            : cuda::fuse_into(arguments, whole);
    if (plan.fused) return side_by_side ? Tensors{whole} : outputs;
    if (!rows) return joined(compute_in_steps(arguments, std::move(outputs)), side_by_side);
  }
  // Faster than index_select, which reads a row from DRAM each time that it is named.
  Tensor gathered = a.new_empty({rows->size(0), a.size(1)});
  if (!cuda::sum_rows(a, std::nullopt, rows->unsqueeze(1), gathered))
    gathered = a.index_select(0, *rows);
  const Fusion of_copy{fusion.epilogue, gathered, fusion.b, fusion.inputs, fusion.scalars};
  return outputs_on_device({gathered,
                            arguments.b,
                            arguments.c,
                            1,
                            1,
                            {},
                            {},
                            arguments.kernel,
                            {},
                            &of_copy,
                            arguments.offsets},
                           shape, side_by_side);
}

// `saves` is an int, because DTensor leaves a bool out of the key of its cached shapes.
template <auto kOutputs>
Tensors product(at::TensorList a, at::TensorList b, const OptionalTensor& bias,
                std::string_view name, at::TensorList inputs, OptionalName activation,
                int64_t saves, OptionalName kernel, std::optional<int64_t> split_k,
                const OptionalTensor& offsets, const OptionalTensor& rows, bool side_by_side,
                at::ArrayRef<double> scalars, std::optional<ScalarType> out_dtype,
                const OptionalTensor& low_a, const OptionalTensor& low_b) {
  TORCH_CHECK(
      !a.empty() && !b.empty() && (offsets || !rows) && !low_a == !low_b && !(offsets && out_dtype),
      "_product needs a and b, offsets with rows, and low_a with low_b. Groups take no out_dtype");
  const Tensors low_rank = low_a ? Tensors{*low_a, *low_b} : Tensors();
  const Fusion fusion{epilogue_named(name, activation, saves), a, b, inputs, scalars, low_rank};
  for (const auto [output, kind] : fusion.epilogue.spec().outputs) {
    TORCH_CHECK(kind == Field::element || (kind != Field::tile && !side_by_side),
                "_product cannot give the output ", output, " of ", name, " in this form");
  }
  const Scalar one = 1;
  const Arguments arguments{a[0],
                            b[0],
                            bias,
                            one,
                            one,
                            out_dtype,
                            {},
                            kernel,
                            split_k,
                            &fusion,
                            offsets ? &*offsets : nullptr,
                            rows ? &*rows : nullptr};
  // A profile would not tell the epilogues apart by the op's name.
  RECORD_FUNCTION(c10::str("cutlass_ops::", offsets ? "grouped_" : "", name),
                  c10::ArrayRef<const c10::IValue>{});
  return kOutputs(arguments, result_shape(arguments), side_by_side);
}

// An exported or traced graph may call the op bare, and so does a second derivative.
template <class... Others>
Tensors product_with_derivatives(c10::DispatchKeySet keys, at::TensorList a, at::TensorList b,
                                 const OptionalTensor& bias, std::string_view name,
                                 at::TensorList inputs, Others... others) {
  const auto has_tangent = [](at::TensorList list) {
    return autograd::isFwGradDefinedTensorList(list);
  };
  const auto is_followed = [](const auto& argument) {
    if constexpr (std::is_same_v<decltype(argument), const OptionalTensor&>)
      return autograd::compute_requires_grad(argument) || autograd::isFwGradDefined(argument);
    return false;
  };
  if (autograd::compute_requires_grad(a, b, inputs) || has_tangent(a) || has_tangent(b) ||
      has_tangent(inputs) || is_followed(bias) || (is_followed(others) || ...)) {
    return product<unfused_outputs>(a, b, bias, name, inputs, others...);
  }
  const at::AutoDispatchBelowADInplaceOrView below;
  return product_op().redispatch(keys & c10::after_autograd_keyset, a, b, bias, name, inputs,
                                 others...);
}

Tensors epilogue_alone(std::string_view name, at::TensorList accumulators, at::TensorList inputs,
                       OptionalName activation) {
  return apply_reference(epilogue_named(name, activation), accumulators, inputs, {});
}

}  // namespace

Tensors compute_in_steps(const Arguments& arguments, Tensors done) {
  const auto& [epilogue, a, b, inputs, scalars, low_rank] = *arguments.fusion;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto multiply = [&](const Tensor& left, const Tensor& right, const OptionalTensor& c,
                            std::optional<ScalarType> dtype) {
    if (!arguments.offsets)
      return gemm_op().call(left, right, c, 1, 1, dtype, {}, arguments.kernel, arguments.split_k,
                            {});
    const Tensor* const rows = arguments.rows_of_a;
    return grouped_op().call(rows ? left.index_select(0, *rows) : left, right, *arguments.offsets,
                             c, dtype, arguments.kernel);
  };
  const OptionalTensor c =
      low_rank.empty() ? arguments.c
                       : multiply(low_rank[0], low_rank[1], arguments.c, arguments.out_dtype);
  if (a.size() > 1) {
    // The sums stay wide until the last segment is in.
    OptionalTensor sums = c;
    for (size_t i = 0; i < a.size(); ++i)
      sums = multiply(a[i], b[i], sums, at::toOpMathType(a[0].scalar_type()));
    done = {sums->to(arguments.result_dtype())};
  } else {
    const bool has_columns =
        b.size() > 1 && c && c->defined() && c->dim() > 0 && !is_one(c->sym_size(-1));
    c10::SymInt first = 0;
    for (size_t i = 0; i < b.size(); first += b[i++].sym_size(-1)) {
      if (i < done.size()) continue;
      done.push_back(multiply(a[0], b[i],
                              has_columns ? c->narrow_symint(-1, first, b[i].sym_size(-1)) : c,
                              arguments.out_dtype));
    }
    if (int(b.size()) > epilogue.accumulators()) done = {at::cat(done, 1)};
  }
  Tensors outputs = apply_reference(epilogue, done, inputs, scalars);
  for (Tensor& output : outputs) output = output.contiguous();
  return outputs;
}

const c10::TypedOperatorHandle<ProductOp>& product_op() {
  static const auto op = op_named<ProductOp>("cutlass_ops::_product");
  return op;
}

TORCH_LIBRARY_FRAGMENT(cutlass_ops, library) {
  constexpr auto kWithDerivatives =
      product_with_derivatives<OptionalName, int64_t, OptionalName, std::optional<int64_t>,
                               const OptionalTensor&, const OptionalTensor&, bool,
                               at::ArrayRef<double>, std::optional<ScalarType>,
                               const OptionalTensor&, const OptionalTensor&>;
  define_op(library, "_product",
            "(Tensor[] a, Tensor[] b, Tensor? bias, str epilogue, Tensor[] inputs, "
            "str? activation=None, int saves=0, str? kernel_name=None, int? split_k=None, "
            "Tensor? offsets=None, Tensor? rows=None, bool side_by_side=False, float[] scalars=[], "
            "ScalarType? out_dtype=None, Tensor? low_a=None, Tensor? low_b=None) -> Tensor[]",
            TORCH_FN(product<outputs_on_device>), TORCH_FN(kWithDerivatives));
  library.impl("_product", c10::DispatchKey::Meta, TORCH_FN(product<new_outputs>));
  // A batch of incoming gradients meets it in a backward pass.
  library.impl("_product", c10::DispatchKey::Batched, TORCH_FN(product<unfused_outputs>));
  library.impl("_product", c10::DispatchKey::FuncTorchBatched, TORCH_FN(product<unfused_outputs>));
  define_composite(
      library, "_epilogue",
      "(str name, Tensor[] accumulators, Tensor[] inputs, str? activation) -> Tensor[]",
      TORCH_FN(epilogue_alone));
}

}  // namespace cutlass_ops
