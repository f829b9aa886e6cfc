// The menu as data, and whether a row of it can run a problem on a device.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "core/device.h"
#include "core/problem.h"

namespace cutlass_ops {

enum class Kind {
  pingpong,
  cooperative,
  streamk,
  mma,
  simt,
  simt3x,
  sliced,
  dmma,
  shallow,
  streaming,
  packed,
  direct
};

// See csrc/menu/row.py for what the fields mean.
struct Kernel {
  const char* name;
  int arch;
  Kind kind;
  DType dtype;
  Precision precision;
  Layout layout_a, layout_b;
  Tile tile;
  Tile warp;  // or one wgmma
  int alignment;
  int stages;
  int shared_bytes;
  int blocks_per_sm;
  bool fuses;
  bool built;

  bool uses_tma() const {
    return kind == Kind::pingpong || kind == Kind::cooperative || kind == Kind::streamk;
  }
  // Whether it loads only whole vectors, and so needs lines that are a whole number of them.
  bool needs_whole_vectors() const { return kind == Kind::mma; }
  bool uses_tensor_cores() const {
    return uses_tma() || kind == Kind::mma || kind == Kind::dmma || kind == Kind::shallow ||
           ((kind == Kind::packed || kind == Kind::streaming) && tile.k > 1);
  }
  // Whether several warps or blocks may share a sum even when K is in one slice.
  bool divides_k() const {
    return kind == Kind::streamk || kind == Kind::streaming || (!uses_tma() && warp.k < tile.k);
  }
};

struct Menu {
  std::vector<Kernel> kernels;
  std::map<std::string, std::string> successors;  // of the names that have left it
  std::vector<int> binary_archs, ptx_archs;

  const Kernel* find(std::string_view name) const;
  // This menu as a whole build for one architecture would have it.
  Menu built_for(int arch) const;
};

const Menu& compiled_menu();

enum class Obstacle { none, dtype, precision, arch, shared_memory, not_built, too_large, too_deep };

// Layout and alignment are never obstacles, since an operand can be repacked.
Obstacle obstacle(const Menu& menu, const Kernel& kernel, const Problem& problem,
                  const Device& device);

std::string explain(Obstacle obstacle, const Kernel& kernel, const Problem& problem,
                    const Device& device);

std::string rebuild_command(int arch);

const char* name_of(Kind kind);

}  // namespace cutlass_ops
