// The order in which blocks take output tiles.
#pragma once

#include <algorithm>

#include "core/triangle.h"
#include "cutlass/fast_math.h"
#include "kernels/common/launch.h"

namespace cutlass_ops {

struct TileIndex {
  int m, n, matrix;
};

// Walks each matrix in bands, turning round at the end of each, so that tiles that run together
// share operands in L2. CUTLASS's swizzle pads the grid to whole bands; here the last is narrower.
class TileOrder {
 public:
  TileOrder() = default;

  TileOrder(const Launch& launch, int tile_m, int tile_n)
      : along_m_(launch.raster == Raster::along_m), triangular_(launch.triangular) {
    int tiles_m = ceil_div(launch.m, tile_m), tiles_n = ceil_div(launch.n, tile_n);
    if (triangular_) {
      triangle_ = Triangle(launch.m, tile_m, tile_n);
      tiles_m = triangle_.pair_length, tiles_n = std::max(1, triangle_.pairs());
      if (triangle_.upper) std::swap(tiles_m, tiles_n);
    }
    per_matrix_ = triangular_ ? triangle_.count() : tiles_m * tiles_n;
    const int breadth = along_m_ ? tiles_n : tiles_m, width = std::min(launch.swizzle, breadth);
    length_ = along_m_ ? tiles_m : tiles_n;
    last_band_ = (breadth - 1) / width;
    count_ = per_matrix_.divisor * launch.batch * launch.stored_slices();
    per_band_ = length_ * width;
    width_ = width;
    last_width_ = breadth - last_band_ * width;
  }

  __host__ __device__ uint32_t count() const { return count_; }

  __device__ TileIndex operator[](int index) const {
    int matrix, in_matrix, band, in_band, step, across;
    per_matrix_(matrix, in_matrix, index);
    per_band_(band, in_band, in_matrix);
    band == last_band_ ? last_width_(step, across, in_band) : width_(step, across, in_band);
    across += band * width_.divisor;
    const int along = band % 2 ? length_ - 1 - step : step;
    const TileIndex tile{along_m_ ? along : across, along_m_ ? across : along, matrix};
    return triangular_ ? unfolded(tile, in_matrix) : tile;
  }

  bool is_one_band() const { return !triangular_ && last_band_ == 0 && count_ == per_matrix_; }

  // The same in that case, in far fewer instructions.
  __device__ TileIndex in_one_band(int index) const {
    int step, across;
    width_(step, across, index);
    return {along_m_ ? step : across, along_m_ ? across : step};
  }

 private:
  // The bands have walked the triangle's rectangle, and its odd line comes after that.
  __device__ TileIndex unfolded(const TileIndex& tile, int in_matrix) const {
    const int past = in_matrix - triangle_.pairs() * triangle_.pair_length;
    const int pair = triangle_.upper ? tile.m : tile.n, along = triangle_.upper ? tile.n : tile.m;
    const auto [m, n] =
        triangle_.unfold(past < 0 ? pair : triangle_.pairs(), past < 0 ? along : past);
    return {m, n, tile.matrix};
  }

  // What `in_one_band` reads comes first, so that it lies in one cache line with its caller's.
  bool along_m_, triangular_;
  cutlass::FastDivmod width_;
  int length_, last_band_;
  uint32_t count_;
  cutlass::FastDivmod per_matrix_, per_band_, last_width_;
  Triangle triangle_{};
};

// The same walk along N, for extents that only the device knows. Bands are about `width` wide.
__device__ inline TileIndex tile_in_bands(uint32_t index, uint32_t tiles_m, uint32_t tiles_n,
                                          uint32_t width) {
  const uint32_t bands = max(1u, (tiles_m + width / 2) / width);
  width = (tiles_m + bands - 1) / bands;
  const uint32_t band = index / (width * tiles_n), in_band = index - band * width * tiles_n;
  const uint32_t own_width = min(width, tiles_m - band * width), step = in_band / own_width;
  return {int(band * width + in_band - step * own_width),
          int(band % 2 ? tiles_n - 1 - step : step)};
}

}  // namespace cutlass_ops
