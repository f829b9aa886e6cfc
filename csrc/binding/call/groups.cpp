#include "binding/call/groups.h"

#include "core/group_limits.h"

namespace cutlass_ops {

c10::SymDimVector grouped_shape(const Arguments& arguments) {
  const Tensor& offsets = *arguments.offsets;
  const auto a = arguments.a.sym_sizes(), b = arguments.b.sym_sizes();
  TORCH_CHECK(a.size() == 2 && (b.size() == 2 || b.size() == 3),
              "grouped_gemm: a and b must be (T, K) and (G, K, N), or (M, T) and (T, N), not ", a,
              " and ", b);
  TORCH_CHECK(must_equal(a[1], b.end()[-2]), "grouped_gemm: shapes ", a, " and ", b,
              " cannot be multiplied");
  TORCH_CHECK(
      offsets.scalar_type() == at::kInt && offsets.dim() == 1 && offsets.layout() == at::kStrided,
      "grouped_gemm: offsets must be a dense vector of torch.int32, not ",
      spell(offsets.scalar_type()), offsets.sym_sizes(),
      ". Try sizes.cumsum(0, dtype=torch.int32)");
  check_placed("grouped_gemm: ", "offsets", offsets, arguments.a);
  const bool in_m = grouped_of(arguments) == Grouped::in_m;
  const c10::SymInt groups = offsets.sym_size(0);
  TORCH_CHECK(!in_m || must_equal(groups, b[0]), "grouped_gemm: b has ", b[0],
              " groups but offsets has ", groups);
  TORCH_CHECK(arguments.alpha.equal(1) && arguments.beta.equal(1) && !arguments.split_k &&
                  !arguments.precision,
              "grouped_gemm: groups take no alpha, beta, split_k or precision");

  if (const Tensor* rows = arguments.rows_of_a) {
    check_placed("grouped_gemm: ", "rows", *rows, arguments.a);
    TORCH_CHECK(in_m && rows->scalar_type() == at::kInt && rows->dim() == 1,
                "grouped_gemm: rows must be a vector of torch.int32, for groups in M");
  }
  const c10::SymInt m = arguments.rows_of_a ? arguments.rows_of_a->sym_size(0) : a[0];
  for (const c10::SymInt* extent : {&m, &a[1], &b.back(), &groups}) {
    TORCH_CHECK(extent->maybe_as_int().value_or(0) <= kMaxGroupedExtent,
                "grouped_gemm: extents may be at most ", kMaxGroupedExtent, ", but the shapes are ",
                a, " and ", b);
  }
  if (arguments.has_c()) {
    const auto c = arguments.c->sym_sizes();
    TORCH_CHECK(c.size() == 2 && must_equal(c[0], groups) && must_equal(c[1], b.back()),
                "grouped_gemm: bias has shape ", c, ", but must have [", groups, ", ", b.back(),
                "]");
  }
  return in_m ? c10::SymDimVector{m, b.back()} : c10::SymDimVector{groups, m, b.back()};
}

Problem describe_groups(const Arguments& arguments, const Strided& a, const Strided& b,
                        std::optional<Strided> c, Strided d) {
  const int64_t groups = arguments.offsets->size(0);
  struct Batch {
    int64_t sizes[3], strides[3];

    Strided with_memory_of(const Strided& own) const {
      return {sizes, strides, 3, own.address, own.dtype};
    }
  } biases, results;
  if (arguments.reads_c()) {
    biases = {{groups, 1, c->sizes[1]}, {c->strides[0], 0, c->strides[1]}};
    c = biases.with_memory_of(*c);
  }
  if (grouped_of(arguments) == Grouped::in_m) {
    results = {{groups, d.sizes[0], d.sizes[1]}, {0, d.strides[0], d.strides[1]}};
    d = results.with_memory_of(d);
  }
  Problem problem = describe(a, b, c, d, Precision::ieee, grouped_of(arguments));
  problem.gathers_a = arguments.rows_of_a;
  // One row that is gathered many times is no broadcast.
  if (problem.gathers_a && a.sizes[0] == 1) problem.a.row_stride = a.sizes[1];
  return problem;
}

}  // namespace cutlass_ops
