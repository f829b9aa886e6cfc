// The order in which blocks take output tiles.
#pragma once

#include <algorithm>

#include "kernels/launch.h"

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
      : along_m_(launch.raster == Raster::along_m) {
    const uint32_t tiles_m = ceil_div(launch.m, tile_m), tiles_n = ceil_div(launch.n, tile_n);
    length_ = along_m_ ? tiles_m : tiles_n;
    breadth_ = along_m_ ? tiles_n : tiles_m;
    band_ = std::min<uint32_t>(launch.swizzle, breadth_);
    count_ = length_ * breadth_ * launch.batch * launch.slices;
  }

  __host__ __device__ uint32_t count() const { return count_; }

  __device__ TileIndex operator[](uint32_t index) const {
    const uint32_t matrix = index / (length_ * breadth_);
    index -= matrix * length_ * breadth_;
    const uint32_t band = index / (length_ * band_);
    index -= band * length_ * band_;
    const uint32_t width = min(band_, breadth_ - band * band_);
    const uint32_t step = index / width;
    const int across = band * band_ + index - step * width;
    const int along = band % 2 ? length_ - 1 - step : step;
    return {along_m_ ? along : across, along_m_ ? across : along, int(matrix)};
  }

 private:
  bool along_m_;
  uint32_t length_, breadth_, band_, count_;
};

}  // namespace cutlass_ops
