// The arguments of the passes between a transformer block's products.
#pragma once

#include "binding/call/arguments.h"

namespace cutlass_ops {

// As NormJob. A residual is added to `scale * x` before the norm, or else to the norm's result.
struct Norm {
  double eps, offset, scale;
  bool centers, adds_after;

  std::string spelled() const {
    std::ostringstream text;
    text << std::hexfloat << eps << offset << scale << centers << adds_after;
    return text.str();
  }
};

struct NormGrads {
  const Tensor &x, &gain;  // what was normalized, and by what
  const Tensor &dy, &dstream;
};

// As HeadsJob, of a tensor of shape (outer, inner, heads, width) whose heads fall into parts.
struct Heads {
  // `Step` in _patterns/fused.py has the same bits.
  enum Step : int64_t {
    kNormalizes = 1,
    kRotates = 2,
    kHeadsFirst = 4,  // the result has the shape (outer, heads, inner, width)
    kHeadsMajor = 8,  // and lies in memory in that order
    kMayShare = 16,   // with nothing to do, the result may be a view of x
  };

  std::vector<int64_t> counts, steps;  // for each part
  int64_t rotary_width;
  bool is_interleaved;
  double eps, offset;

  size_t size() const { return counts.size(); }
  bool has(size_t part, int64_t bits) const { return steps[part] & bits; }
  bool any_has(int64_t bits) const {
    return std::any_of(steps.begin(), steps.end(), [&](int64_t own) { return own & bits; });
  }
  int64_t first_of(size_t part) const {
    return std::accumulate(counts.begin(), counts.begin() + part, int64_t(0));
  }
  Tensor part_of(const Tensor& whole, size_t part) const {
    return whole.narrow(2, first_of(part), counts[part]);
  }

  // A view keeps all of x alive, which costs nothing if the backward pass needs x anyway.
  bool shares(size_t part) const {
    return has(part, kMayShare) && !has(part, kNormalizes | kRotates) &&
           (any_has(kNormalizes) || !any_has(kRotates));
  }

  std::string spelled() const {
    std::ostringstream text;
    text << at::IntArrayRef(counts) << at::IntArrayRef(steps) << rotary_width << std::hexfloat
         << eps << is_interleaved << offset;
    return text.str();
  }
};

// The tables broadcast to (outer, inner, 1, their width).
struct HeadsTensors {
  Tensor x;  // backward, only if a part normalizes
  Tensor cos, sin;
  Tensors gains;  // for each part. Any may be undefined
};

}  // namespace cutlass_ops
