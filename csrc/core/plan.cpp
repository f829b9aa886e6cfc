#include "core/plan.h"

#include <algorithm>
#include <cmath>

#include "core/families/family.h"
#include "core/smem_layout.h"
#include "core/triangle.h"

namespace cutlass_ops {
namespace {

// More than any GPU has. Broadcast operands can describe copies whose size would overflow.
constexpr int64_t kMaxCopyBytes = int64_t{1} << 56;

// A copy in passes may take as much memory as the result does, or this much.
constexpr double kLeastPassBytes = 32 << 20;
constexpr int kPassStep = 256;  // of K

bool readable_in_place(const Kernel& kernel, const Matrix& matrix, int64_t rows, int64_t cols) {
  return (cols == 1 || matrix.col_stride == 1) && (rows == 1 || matrix.row_stride >= cols) &&
         matrix.alignment >= kernel.alignment * size_of(matrix.dtype) &&
         matrix.row_stride % kernel.alignment == 0 && matrix.batch_stride % kernel.alignment == 0 &&
         kernel.family->can_load(kernel, matrix, cols);
}

// Long rows start on cache lines, which costs them at most a sixteenth more memory.
int64_t pitch_of(int64_t length, int size) {
  return round_up(length,
                  (length * size >= 16 * kCacheLineBytes ? kCacheLineBytes : kVectorBytes) / size);
}

int64_t capped_product(int64_t left, int64_t right) {
  return left > kMaxCopyBytes / right ? kMaxCopyBytes : left * right;
}

double bytes_of_result(const Problem& problem) {
  return double(problem.batch) * problem.m * problem.n * size_of(problem.d.dtype);
}

Source packed(DType dtype, int64_t matrices, int64_t count, int64_t length) {
  const int64_t pitch = pitch_of(length, size_of(dtype)), elements = capped_product(count, pitch);
  return {{pitch, 1, matrices > 1 ? elements : 0, kVectorBytes, dtype},
          0,
          capped_product(matrices, elements * size_of(dtype))};
}

Source source_of(const Kernel& kernel, Layout layout, Matrix matrix, int64_t batch, int64_t rows,
                 int64_t cols, bool must_repack) {
  // From here on, the kernel wants contiguous rows.
  if (layout == Layout::col) {
    matrix = transposed(matrix);
    std::swap(rows, cols);
  }
  Source source{matrix};
  const bool fixed_order = layout == Layout::row || layout == Layout::col;
  if (must_repack || matrix.scattered ||
      (fixed_order && !readable_in_place(kernel, matrix, rows, cols)) ||
      (layout == Layout::either && !major_order(matrix, rows, cols))) {
    source = packed(matrix.dtype, matrix.batch_stride ? batch : 1, rows, cols);
    source.transposes = matrix.row_stride > 0 && matrix.col_stride > matrix.row_stride;
  } else if (fixed_order && rows == 1) {
    source.matrix.row_stride = round_up(cols, kernel.alignment);
  }
  if (layout == Layout::col) source.matrix = transposed(source.matrix);
  return source;
}

}  // namespace

Problem Plan::likely(Problem problem, const Tile& tile, const Cluster& cluster) const {
  if (problem.grouped == Grouped::in_k) problem.k = ceil_div(problem.k, problem.batch);
  if (problem.grouped != Grouped::in_m) return problem;
  const int64_t groups = std::min(problem.batch, problem.m), span = tile.m * cluster.m;
  const double wasted = span / 2.0 - kernel->family->spared_rows(tile);
  const double spans = std::max<double>(groups, (problem.m + groups * wasted) / span);
  // Of the counts near a group's own, the one that divides the spans most evenly.
  const auto misfit = [&](int64_t each) { return std::abs(std::remainder(spans, each)); };
  const int64_t own = std::llround(spans / groups), reach = std::min<int64_t>(own / 4, 4);
  int64_t each = own;
  for (int64_t near = own - reach; near <= own + reach; ++near) {
    if (misfit(near) < misfit(each)) each = near;
  }
  const int64_t rows = ceil_div(problem.m, groups);
  problem.m = 2 * rows <= span ? rows : each * span;
  problem.batch = std::llround(spans / each);
  return problem;
}

void append_to_workspace(Plan& plan, Source& source) {
  if (!source.in_workspace()) return;
  source.workspace_offset = round_up(plan.workspace_bytes, kCacheLineBytes);
  plan.workspace_bytes = source.workspace_offset + source.bytes;
}

Plan sourced_plan(const Kernel& kernel, const Problem& problem, bool swap, bool whole_k) {
  Plan plan;
  plan.kernel = &kernel;
  plan.swap = swap;
  plan.fused = problem.has_fusion();
  if (const Segments& segments = problem.segments; segments.count > 1 || segments.low_rank) {
    Problem first = problem;
    if (segments.count > 1)
      (segments.axis == Segments::k ? first.k : first.n) = segments.extents[0];
    first.segments = {};
    plan = sourced_plan(kernel, first, swap, whole_k);
    plan.fused = true;
    if (!segments.along(Segments::k) && !segments.low_rank) return plan;
    // Each segment starts a new step.
    plan.padded_k = round_up(first.k, kernel.tile.k) + round_up(segments.low_rank, kernel.tile.k);
    for (int i = 1; i < segments.count && segments.axis == Segments::k; ++i)
      plan.padded_k += round_up(segments.extents[i], kernel.tile.k);
    plan.slice_k = plan.padded_k;
    return plan;
  }
  const int64_t whole = round_up(problem.k, kernel.family->k_multiple(kernel, whole_k));
  const bool pads = whole != problem.k;
  const auto read = [&](int64_t k) {
    plan.slice_k = plan.padded_k = k;
    plan.a = source_of(kernel, kernel.layout_a, problem.a, problem.batch, problem.m, k, pads);
    plan.b = source_of(kernel, kernel.layout_b, problem.b, problem.batch, k, problem.n, pads);
  };
  read(whole);
  const double room = std::max(kLeastPassBytes, bytes_of_result(problem));
  const double copied = plan.a.bytes + plan.b.bytes;
  if (copied > room && !kernel.family->reads_each_order(kernel) && !whole_k &&
      !problem.a.scattered && !problem.b.scattered) {
    const int64_t most = std::max<int64_t>(1, whole * room / copied / kPassStep) * kPassStep;
    read(std::min(whole, round_up(ceil_div(whole, ceil_div(whole, most)), kPassStep)));
    plan.passes = ceil_div(whole, plan.padded_k);
  }
  append_to_workspace(plan, plan.a);
  append_to_workspace(plan, plan.b);
  return plan;
}

Plan whole_plan(const Plan& sourced, const Tile& tile, const Cluster& cluster,
                const Problem& problem, const Device& device) {
  Plan plan = sourced;
  plan.tile = tile;
  plan.cluster = cluster;
  if (problem.grouped == Grouped::in_k) plan.slice_k = problem.k;
  plan.sm_count = device.sm_count;
  plan.resident_clusters = device.resident_clusters(cluster.size());
  plan.kernel->family->arrange(plan, problem, device);
  // L2 cannot keep such a result for the next kernel, and it would push the operands out.
  plan.streams_result = bytes_of_result(problem) > device.l2_bytes;
  return plan;
}

Plan sliced_plan(const Plan& whole, int64_t slices) {
  slices = std::min(slices, whole.padded_k);
  const int64_t slice_k = round_up(ceil_div(whole.padded_k, slices), whole.tile.k);
  if (slice_k >= whole.padded_k) return whole;
  Plan plan = whole;
  plan.slice_k = slice_k;
  plan.slices = ceil_div(whole.padded_k, slice_k);
  return plan;
}

Plan split_plan(const Plan& whole, const Problem& problem, int64_t slices) {
  const Plan plan = sliced_plan(whole, slices);
  return plan.slices > 1 ? with_partials(plan, problem) : plan;
}

Plan with_partials(Plan plan, const Problem& problem) {
  const DType dtype = accumulator_of(problem.dtype());
  const int64_t count = capped_product(problem.batch, plan.stored_slices());
  // In the order of the result, so that the pass need not scatter.
  if (plan.kernel->family->stores_columns() && problem.d.row_stride == 1 &&
      problem.d.col_stride > 1 && problem.m * size_of(dtype) % kVectorBytes == 0) {
    plan.partials = packed(dtype, count, problem.n, problem.m);
    plan.partials.matrix = transposed(plan.partials.matrix);
  } else {
    plan.partials = packed(dtype, count, problem.m, problem.n);
  }
  append_to_workspace(plan, plan.partials);
  return plan;
}

bool copies_needlessly(const Plan& plan, const Problem& problem) {
  const auto needless = [](const Source& source, const Matrix& original) {
    return source.transposes && !original.scattered && strides_aligned(original, kVectorBytes) &&
           (original.row_stride == 1 || original.col_stride == 1);
  };
  return plan.kernel->family->reads_each_order(*plan.kernel) &&
         (needless(plan.a, problem.a) || needless(plan.b, problem.b));
}

int64_t tile_count(const Plan& plan, const Problem& problem) {
  if (plan.triangular)
    return problem.batch * Triangle(problem.m, plan).count() * plan.cluster.size();
  return ceil_div(problem.batch, plan.tile.matrices) *
         round_up(ceil_div(problem.m, plan.tile.m), plan.cluster.m) *
         round_up(ceil_div(problem.n, plan.tile.n), plan.cluster.n);
}

}  // namespace cutlass_ops
