#include "core/work.h"

#include "core/families/family.h"

namespace cutlass_ops::cost {

double tensor_rate(const Device& device, DType dtype, Precision precision) {
  return device.f16_mma_rate / (precision == Precision::tf32x3 ? 6 : size_of(dtype) / 2.0);
}

double bytes_of(const Matrix& matrix, double batch, double rows, double cols) {
  return (matrix.batch_stride ? batch : 1) * (matrix.row_stride ? rows : 1) *
         (matrix.col_stride ? cols : 1) * size_of(matrix.dtype);
}

double straddling(const Matrix& matrix) {
  return 1 + kAddedByStraddling * (!strides_aligned(matrix, kCacheLineBytes) +
                                   !strides_aligned(matrix, kSectorBytes));
}

double Work::peak_rate() const { return kernel.family->peak_rate(kernel, device); }

// What each wave reads comes from DRAM again, unless L2 can keep it.
double Work::dram() const {
  const double batch = problem.batch, m = problem.m, n = problem.n, k = problem.k;
  const auto read = [&](Matrix matrix, double rows, double cols) {
    matrix.batch_stride += problem.is_grouped();
    return bytes_of(matrix, batch, rows, cols);
  };
  const double a = read(plan.a.matrix, m, k), b = read(plan.b.matrix, k, n);
  const bool along_m = plan.raster == Raster::along_m;
  const double band =
      double(plan.swizzle) * (along_m ? tile.n * plan.cluster.n : tile.m * plan.cluster.m);
  const double wave = device.sm_count * kernel.blocks_per_sm * rows * cols / band;
  const auto reread = [&](double bytes, double in_use, double passes) {
    return bytes * std::max(0.0, passes - 1) *
           std::max(0.0, 1 - device.operand_cache_bytes() / in_use);
  };
  const double length = along_m ? m : n, breadth = along_m ? n : m, k_bytes = plan.slice_k * size;
  const double again =
      reread(along_m ? a : b, (length + band) * k_bytes, breadth / band) +
      reread(along_m ? b : a, (std::min(band, breadth) + wave) * k_bytes, length / wave);
  const double written = batch * plan.stored_slices() * m * n * size_of(out.dtype);
  const double c = has_c ? bytes_of(problem.c, batch, m, n) : 0;
  const double once = problem.symmetric && !plan.b.in_workspace() ? b : a + b;
  const double halved = plan.triangular && !plan.mirrors_tiles;
  return (once + c + again / (1 + plan.triangular) + written / (1 + halved)) /
         device.dram_bytes_per_us;
}

double Work::tiled_dram_cost() const {
  const bool of_a = problem.m > problem.n;
  const bool along_k = of_a ? kernel.layout_a == Layout::row : kernel.layout_b == Layout::col;
  const int run = along_k ? tile.k : of_a ? tile.m : tile.n;
  const bool is_whole = run >= (along_k ? problem.k : of_a ? problem.m : problem.n);
  const double reading =
      is_whole ? 0 : (along_k ? kShortRunBytes : kShortColumnRunBytes) / (run * size);
  const double writing =
      (tile.n < problem.n) * kShortWrittenRunBytes / (tile.n * size_of(out.dtype)) +
      kAddedByUnalignedResult * !strides_aligned(out, kVectorBytes);
  const double m = problem.m, n = problem.n, result = m * n * size_of(out.dtype);
  const double written = result / (result + (m + n) * problem.k * size);
  return 1 + (1 - written) * reading + written * writing;
}

double Work::load_bytes(const Source& source, Layout layout, double rows, double cols) const {
  const double length = (layout == Layout::row ? cols : rows) * size;
  return (layout == Layout::row ? rows : cols) *
         std::max<double>(length * straddling(source.matrix), kernel.family->least_load_bytes());
}

// Blocks that share an SM share its units, and hide each other's latency.
Times Work::times_of(const Block& block) const {
  const double busy = turns * (block.math + block.instructions);
  const double waiting =
      block.waves * (block.trips * kLatencyCycles + block.lone_math_cost * block.math +
                     kLoneWarpCost * block.busiest_warp);
  const double fullness = std::min(1.0, 2 * tiles / (device.sm_count * block.resident));
  return {kFullStart * fullness, busy * cycle, slowest(waiting * cycle, kBlockStart * tiles),
          dram(), l2(block.l2_bytes)};
}

}  // namespace cutlass_ops::cost
