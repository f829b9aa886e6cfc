// The menu as data, and whether a row of it can run a problem on a device.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/device.h"
#include "core/problem.h"

namespace cutlass_ops {

class Family;

// See csrc/menu/row.py for what the fields mean.
struct Kernel {
  const char* name;
  int arch;
  const char* kind;
  const Family* family;
  DType dtype;
  Precision precision;
  Layout layout_a, layout_b;
  Tile tile;
  int least_n, step_n;  // of the widths that a wgmma tile can take, up to its own
  Tile warp;            // or one wgmma
  int alignment;
  int stages, stage_room, staging_bytes, most_joined;
  int shared_bytes;
  int blocks_per_sm;
  int epilogue;  // the index of the one that it has besides "linear"
  Grouped grouped;
  int most_segments;
  bool takes_low_rank, gathers;
  // Whether it is there for its epilogue, and runs other products only when forced.
  bool is_variant;
  bool built;

  bool fuses() const { return epilogue > 0; }
  // Of the problem as it sees it.
  bool takes_scales(const Problem& problem) const;
};

struct Menu {
  std::vector<Kernel> kernels;
  std::vector<int> binary_archs, ptx_archs;

  const Kernel* find(std::string_view name) const;
  bool serves(const Problem& problem, const Device& device) const;
  // This menu as a whole build for one architecture would have it.
  Menu built_for(int arch) const;
};

const Menu& compiled_menu();

enum class Obstacle {
  none,
  dtype,
  groups,
  scales,
  precision,
  arch,
  shared_memory,
  not_built,
  too_large,
  long_k
};

// Layout and alignment are never obstacles, since an operand can be repacked.
Obstacle obstacle(const Menu& menu, const Kernel& kernel, const Problem& problem,
                  const Device& device);

std::string explain(Obstacle obstacle, const Kernel& kernel, const Problem& problem,
                    const Device& device);

std::string rebuild_command(int arch);

}  // namespace cutlass_ops
