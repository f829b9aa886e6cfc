// The tiles that reach into one triangle of a square result.
#pragma once

#include <algorithm>

#include "core/schedule.h"

namespace cutlass_ops {

// They lie in lines of falling length, each as wide as a tile's longer side. The first line pairs
// with the last, and so on, which makes a rectangle. An odd line in the middle is left over.
struct Triangle {
  Triangle() = default;
  Triangle(int64_t extent, int tile_m, int tile_n)
      : upper(tile_m > tile_n),
        wide(std::max(tile_m, tile_n)),
        narrow(std::min(tile_m, tile_n)),
        lines(ceil_div(extent, wide)),
        length(ceil_div(extent, narrow)),
        // If the sides do not divide, some pairs take a tile of the other triangle to fill up.
        pair_length(length + (length - start_of(lines - 1)) + (wide % narrow != 0)) {}

  // Of a schedule's clusters.
  Triangle(int64_t extent, const Schedule& schedule)
      : Triangle(extent, schedule.tile.m * schedule.cluster.m,
                 schedule.tile.n * schedule.cluster.n) {}

  constexpr int pairs() const { return lines / 2; }
  constexpr int64_t count() const {
    return int64_t(pairs()) * pair_length + lines % 2 * (length - start_of(pairs()));
  }

  struct Place {
    int m, n;
  };

  // Neighbouring pairs stay side by side in both of their lines, and so share operands.
  constexpr Place unfold(int pair, int along) const {
    const bool in_first = along < length - start_of(pair);
    const int line = in_first ? pair : lines - 1 - pair;
    const int place = in_first ? length - 1 - along : along + length - pair_length;
    return {upper ? line : place, upper ? place : line};
  }

  bool upper;  // whether the lines are rows
  int wide, narrow, lines, length, pair_length;

 private:
  constexpr int start_of(int line) const { return unsigned(line * wide) / narrow; }
};

}  // namespace cutlass_ops
