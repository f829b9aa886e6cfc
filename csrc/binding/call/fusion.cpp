#include "binding/call/fusion.h"

#include "binding/call/groups.h"

namespace cutlass_ops {
namespace {

bool is_for_rows(Field kind) { return kind == Field::row || kind == Field::index; }

void check_like_a(const char* name, const Tensor& tensor, const Tensor& a, ScalarType dtype) {
  check_placed("gemm: ", name, tensor, a);
  TORCH_CHECK(tensor.scalar_type() == dtype, "gemm: ", name, " is ", spell(tensor.scalar_type()),
              ", but must be ", spell(dtype));
}

void check_counts(const Arguments& arguments) {
  const auto& [epilogue, a, b, inputs, scalars, low_rank] = *arguments.fusion;
  const EpilogueSpec& spec = epilogue.spec();
  TORCH_CHECK(arguments.alpha.equal(1) && arguments.beta.equal(1) &&
                  (epilogue.is_linear() || arguments.result_dtype() == arguments.a.scalar_type()),
              "gemm: segments take no alpha or beta, and an epilogue no out_dtype either");
  TORCH_CHECK(b.size() <= kMaxSegments && (a.size() == 1 || a.size() == b.size()),
              "gemm: b may have up to ", kMaxSegments, " segments, and a one or as many, not ",
              b.size(), " and ", a.size());
  TORCH_CHECK(spec.accumulators == 1 || (a.size() == 1 && int(b.size()) == spec.accumulators),
              "gemm: the epilogue ", spec.name, " takes one a and ", spec.accumulators, " of b");
  TORCH_CHECK(inputs.size() == spec.inputs.size() && int(scalars.size()) == spec.scalars,
              "gemm: the epilogue ", spec.name, " takes ", spec.inputs.size(), " inputs and ",
              spec.scalars, " scalars, not ", inputs.size(), " and ", scalars.size());
  TORCH_CHECK(spec.has_bias || !arguments.has_c(), "gemm: the epilogue ", spec.name, " takes no c");
  TORCH_CHECK(!arguments.offsets || (spec.takes_groups && int(b.size()) == spec.accumulators &&
                                     grouped_of(arguments) == Grouped::in_m),
              "grouped_gemm: the only epilogues of groups are a gate's, with b of shape (G, K, N)");
}

// Widens `shape` by the segments that lie side by side.
void check_segments(const Arguments& arguments, c10::SymDimVector& shape) {
  const auto& [epilogue, a, b, inputs, scalars, low_rank] = *arguments.fusion;
  const bool along_k = a.size() > 1;
  for (size_t i = 1; i < b.size(); ++i) {
    const Tensor& left = a[along_k * i];
    check_like_a("a segment of a", left, a[0], a[0].scalar_type());
    check_like_a(epilogue.accumulators() > 1 ? "up" : "a segment of b", b[i], a[0],
                 a[0].scalar_type());
    const auto first = b[0].sym_sizes(), own = b[i].sym_sizes();
    if (epilogue.accumulators() > 1) {
      TORCH_CHECK(std::equal(first.begin(), first.end(), own.begin(), own.end(), must_equal),
                  "gemm: gate has shape ", first, " but up has shape ", own);
      continue;
    }
    TORCH_CHECK(shape.size() == 2 && left.dim() == 2 && own.size() == 2 &&
                    must_equal(left.sym_size(0), shape[0]) &&
                    must_equal(left.sym_size(1), own[0]) &&
                    (!along_k || must_equal(own[1], shape[1])),
                "gemm: segments of shapes ", left.sym_sizes(), " and ", own,
                " do not go with the first, of shapes ", a[0].sym_sizes(), " and ", first);
    if (!along_k) shape[1] += own[1];
  }
}

// It has the columns of all accumulators.
void check_low_rank(const Arguments& arguments, const c10::SymDimVector& shape) {
  const Tensor &a = arguments.fusion->low_rank[0], &b = arguments.fusion->low_rank.at(1);
  check_like_a("the low-rank a", a, arguments.a, arguments.a.scalar_type());
  check_like_a("the low-rank b", b, arguments.a, arguments.a.scalar_type());
  TORCH_CHECK(!arguments.offsets && shape.size() == 2 && a.dim() == 2 && b.dim() == 2 &&
                  must_equal(a.sym_size(0), shape[0]) && must_equal(a.sym_size(1), b.sym_size(0)) &&
                  must_equal(b.sym_size(1), shape[1] * arguments.fusion->epilogue.accumulators()),
              "gemm: a low-rank term of shapes ", a.sym_sizes(), " and ", b.sym_sizes(),
              " does not go with a result of shape ", c10::SymIntArrayRef(shape));
}

}  // namespace

Epilogue epilogue_named(std::string_view name, OptionalName activation, bool saves) {
  const auto& specs = epilogue_specs();
  const auto spec =
      std::find_if(specs.begin(), specs.end(), [&](auto& own) { return own.name == name; });
  TORCH_CHECK_VALUE(spec != specs.end(), "there is no epilogue named '", name, "'");
  for (const Activation own : spec->activations) {
    if (activation.value_or("") == name_of(own)) return {int(spec - specs.begin()), own, saves};
  }
  TORCH_CHECK_VALUE(false, "the epilogue ", name, " has no activation named '",
                    activation.value_or(""), "'");
}

c10::SymDimVector fused_shape(const Arguments& arguments) {
  const Fusion& fusion = *arguments.fusion;
  check_counts(arguments);
  const OptionalTensor no_bias;
  c10::SymDimVector shape = arguments.offsets
                                ? grouped_shape(arguments)
                                : dense_shape({arguments.a, arguments.b, no_bias, 1, 1});
  check_segments(arguments, shape);
  if (!fusion.low_rank.empty()) check_low_rank(arguments, shape);
  const auto check_shape = [&](const char* name, const Tensor& input, size_t dropped) {
    const auto wanted = c10::SymIntArrayRef(shape).slice(0, shape.size() - dropped);
    TORCH_CHECK(expands_to(input.sym_sizes(), wanted), "gemm: ", name, " of shape ",
                input.sym_sizes(), " does not broadcast to ", wanted);
  };
  if (arguments.has_c() && !arguments.offsets) check_shape("c", *arguments.c, 0);
  for (size_t place = 0; place < fusion.inputs.size(); ++place) {
    const auto [name, kind] = fusion.epilogue.spec().inputs[place];
    const ScalarType dtype = kind == Field::row     ? at::kFloat
                             : kind == Field::index ? at::kLong
                                                    : arguments.a.scalar_type();
    check_like_a(name, fusion.inputs[place], arguments.a, dtype);
    check_shape(name, fusion.inputs[place], is_for_rows(kind));
  }
  return shape;
}

const Tensor* first_element_input(const Fusion& fusion) {
  const EpilogueSpec& spec = fusion.epilogue.spec();
  for (size_t place = 0; place < spec.inputs.size() && !spec.has_bias; ++place) {
    if (spec.inputs[place].kind == Field::element) return &fusion.inputs[place];
  }
  return nullptr;
}

Matrix matrix_of(const Tensor& tensor) {
  const auto stride = [&](int dim) {
    return tensor.dim() < -dim || tensor.size(dim) == 1 ? 0 : tensor.stride(dim);
  };
  const bool is_aligned = address_of(tensor) % kVectorBytes == 0;
  return {stride(-2), stride(-1), stride(-3), is_aligned ? kVectorBytes : 1,
          dtype_of(tensor.scalar_type()).value_or(DType::f64)};
}

void describe_fusion(const Arguments& arguments, const Strided& result, Problem& problem) {
  const auto& [epilogue, a, b, inputs, scalars, low_rank] = *arguments.fusion;
  const at::IntArrayRef shape(result.sizes, result.rank);
  problem.epilogue = epilogue;
  bool suits = true;
  if (b.size() > 1) {
    const bool along_k = a.size() > 1;
    problem.segments = {along_k ? Segments::k : Segments::n, int(b.size())};
    if (along_k) problem.k = 0;
    for (size_t i = 0; i < b.size(); ++i) {
      const int64_t extent = problem.segments.extents[i] = b[i].size(along_k ? -2 : -1);
      TORCH_CHECK((extent == 0) == (problem.segments.extents[0] == 0), "gemm: a segment is empty");
      problem.k += along_k * extent;
      suits &= (b[i].dim() == 2 || problem.is_grouped()) &&
               lies_alike(problem.b, matrix_of(b[i])) &&
               (!along_k || lies_alike(problem.a, matrix_of(a[i])));
    }
  }
  if (!low_rank.empty() && (problem.segments.low_rank = low_rank[1].size(0))) {
    suits &= lies_alike(problem.a, matrix_of(low_rank[0])) &&
             lies_alike(problem.b, matrix_of(low_rank[1]));
  }
  const auto fits = [&](const Tensor& input, Field kind) {
    if (is_for_rows(kind))
      return input.sizes() == shape.slice(0, shape.size() - 1) && input.is_contiguous();
    const Matrix own = matrix_of(input);
    const bool is_whole =
        kind == Field::column
            ? input.numel() == shape.back()
            : input.sizes() == shape &&
                  (input.dim() == 2 || (input.is_contiguous() && own.row_stride > 0));
    return is_whole && own.col_stride == 1 && own.alignment == kVectorBytes &&
           own.row_stride * size_of(own.dtype) % kVectorBytes == 0;
  };
  if (arguments.has_c() && !epilogue.is_linear()) suits &= fits(*arguments.c, Field::column);
  for (size_t place = 0; place < inputs.size(); ++place) {
    suits &= fits(inputs[place], epilogue.spec().inputs[place].kind);
  }
  problem.suits_fusion = suits && problem.has_fusion();
}

}  // namespace cutlass_ops
