#include "core/plan.h"

#include <algorithm>

#include "core/smem_layout.h"
#include "core/tiling.h"

namespace cutlass_ops {
namespace {

constexpr int64_t kMaxTmaStrideBytes = int64_t{1} << 40;
constexpr int kMmaK = 16;  // of a 16-bit instruction
// More than any GPU has. Broadcast operands can describe copies whose size would overflow.
constexpr int64_t kMaxCopyBytes = int64_t{1} << 56;

// An operand seen as lines that are contiguous in the kernel's layout.
struct Lines {
  Matrix matrix;
  int64_t count, length;
};

Lines lines_of(const Matrix& matrix, int64_t rows, int64_t cols, Layout layout) {
  return layout == Layout::col ? Lines{transposed(matrix), cols, rows} : Lines{matrix, rows, cols};
}

bool readable_in_place(const Kernel& kernel, const Lines& lines) {
  const Matrix& matrix = lines.matrix;
  const int size = size_of(matrix.dtype);
  return (lines.length == 1 || matrix.col_stride == 1) &&
         (lines.count == 1 || matrix.row_stride >= lines.length) &&
         matrix.alignment >= kernel.alignment * size && matrix.row_stride % kernel.alignment == 0 &&
         matrix.batch_stride % kernel.alignment == 0 &&
         (!kernel.needs_whole_vectors() || lines.length % kernel.alignment == 0) &&
         (!kernel.uses_tma() ||
          std::max(matrix.row_stride, matrix.batch_stride) < kMaxTmaStrideBytes / size);
}

// Long lines start on cache lines, which costs them at most a sixteenth more memory.
int64_t pitch_of(int64_t length, int size) {
  return round_up(length,
                  (length * size >= 16 * kCacheLineBytes ? kCacheLineBytes : kVectorBytes) / size);
}

int64_t capped_product(int64_t left, int64_t right) {
  return left > kMaxCopyBytes / right ? kMaxCopyBytes : left * right;
}

Source packed(DType dtype, int64_t matrices, int64_t count, int64_t length) {
  const int64_t pitch = pitch_of(length, size_of(dtype)), elements = capped_product(count, pitch);
  return {{pitch, 1, matrices > 1 ? elements : 0, kVectorBytes, dtype},
          0,
          capped_product(matrices, elements * size_of(dtype))};
}

Source source_of(const Kernel& kernel, Layout layout, const Matrix& matrix, int64_t batch,
                 int64_t rows, int64_t cols, bool must_repack) {
  const Lines lines = lines_of(matrix, rows, cols, layout);
  Source source{lines.matrix};
  const bool fixed_order = layout == Layout::row || layout == Layout::col;
  if (must_repack || matrix.scattered || (fixed_order && !readable_in_place(kernel, lines)) ||
      (layout == Layout::either && !major_order(matrix, rows, cols))) {
    source = packed(matrix.dtype, matrix.batch_stride ? batch : 1, lines.count, lines.length);
    source.transposes = lines.matrix.col_stride != 1 && lines.length > 1;
  } else if (fixed_order && lines.count == 1) {
    source.matrix.row_stride = round_up(lines.length, kernel.alignment);
  }
  if (layout == Layout::col) source.matrix = transposed(source.matrix);
  return source;
}

void append_to_workspace(Plan& plan, Source& source) {
  if (!source.repacked()) return;
  source.workspace_offset = round_up(plan.workspace_bytes, kCacheLineBytes);
  plan.workspace_bytes = source.workspace_offset + source.bytes;
}

}  // namespace

Plan sourced_plan(const Kernel& kernel, const Problem& problem, bool swap, bool whole_k) {
  Plan plan;
  plan.kernel = &kernel;
  plan.swap = swap;
  // Vector loads along K need whole vectors, so both operands gain zeros.
  const bool vectors_along_k = kernel.needs_whole_vectors() &&
                               (kernel.layout_a == Layout::row || kernel.layout_b == Layout::col);
  plan.padded_k = round_up(problem.k, vectors_along_k ? kernel.alignment : 1);
  // A 2.x main loop starts with the odd part of K, which would shift what each instruction adds up.
  if (whole_k && kernel.kind == Kind::mma) plan.padded_k = round_up(problem.k, kMmaK);
  plan.slice_k = plan.padded_k;
  const bool pads = plan.padded_k != problem.k;
  plan.a =
      source_of(kernel, kernel.layout_a, problem.a, problem.batch, problem.m, plan.padded_k, pads);
  plan.b =
      source_of(kernel, kernel.layout_b, problem.b, problem.batch, plan.padded_k, problem.n, pads);
  append_to_workspace(plan, plan.a);
  append_to_workspace(plan, plan.b);
  return plan;
}

Plan whole_plan(const Plan& sourced, const Tile& tile, const Cluster& cluster,
                const Problem& problem, const Device& device) {
  Plan plan = sourced;
  plan.tile = tile;
  plan.cluster = cluster;
  plan.resident_clusters = device.resident_clusters(cluster.size());
  if (plan.kernel->layout_a == Layout::either) plan.staging = staging_of(plan, problem, tile);
  choose_tile_order(plan, problem, device);
  // L2 cannot keep such a result for the next kernel, and it would push the operands out.
  plan.streams_result =
      double(problem.batch) * problem.m * problem.n * size_of(problem.d.dtype) > device.l2_bytes;
  return plan;
}

Plan split_plan(const Plan& whole, const Problem& problem, int64_t slices) {
  slices = std::min(slices, whole.padded_k);
  const int64_t slice_k = round_up(ceil_div(whole.padded_k, slices), whole.tile.k);
  if (slice_k >= whole.padded_k) return whole;
  Plan plan = whole;
  plan.slice_k = slice_k;
  plan.slices = ceil_div(whole.padded_k, slice_k);
  plan.partials = packed(accumulator_of(problem.dtype()),
                         capped_product(problem.batch, plan.slices), problem.m, problem.n);
  append_to_workspace(plan, plan.partials);
  return plan;
}

Plan stream_k_plan(const Plan& plan, const Problem& problem, int ways) {
  const int size = plan.cluster.size(), clusters = plan.resident_clusters;
  const int tiles = tile_count(plan, problem) / size * plan.slices % clusters;
  const int64_t steps = tiles * ceil_div(plan.slice_k, plan.tile.k);
  const int sharers = std::min<int64_t>({clusters, tiles * ways, steps / 2});
  if (sharers <= tiles || steps > kMaxExtent) return plan;
  Plan shared = plan;
  shared.stream_k = {tiles, sharers};
  shared.scratch.bytes = shared.stream_k.flag_bytes(size) +
                         int64_t(sharers) * size * plan.tile.m * plan.tile.n * sizeof(float);
  append_to_workspace(shared, shared.scratch);
  return shared;
}

bool copies_needlessly(const Plan& plan, const Problem& problem) {
  const auto needless = [](const Source& source, const Matrix& original) {
    return source.transposes && !original.scattered && strides_aligned(original, kVectorBytes) &&
           (original.row_stride == 1 || original.col_stride == 1);
  };
  // TF32 wgmma has no other way.
  return (!plan.kernel->uses_tma() || plan.kernel->dtype != DType::f32) &&
         (needless(plan.a, problem.a) || needless(plan.b, problem.b));
}

int64_t tile_count(const Plan& plan, const Problem& problem) {
  return ceil_div(problem.batch, plan.tile.matrices) *
         round_up(ceil_div(problem.m, plan.tile.m), plan.cluster.m) *
         round_up(ceil_div(problem.n, plan.tile.n), plan.cluster.n);
}

}  // namespace cutlass_ops
