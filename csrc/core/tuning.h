// Plans that a user has measured to be the best, which take the place of the cost model's.
#pragma once

#include <map>
#include <string>

#include "core/plan.h"

namespace cutlass_ops {

// What a tuning file knows of a problem, under these names. So their meanings, which docs/tuning.md
// gives, must never change.
#define CUTLASS_OPS_TUNING_FIELDS(X) \
  X(int64_t, m)                      \
  X(int64_t, n)                      \
  X(int64_t, k)                      \
  X(int64_t, batch)                  \
  X(bool, c)                         \
  X(std::string, dtype)              \
  X(std::string, out_dtype)          \
  X(std::string, precision)          \
  X(std::string, a)                  \
  X(std::string, b)                  \
  X(std::string, epilogue)           \
  X(std::string, activation)         \
  X(std::string, groups) X(std::string, segments) X(std::string, a_scale) X(std::string, b_scale)

struct TuningKey {
#define CUTLASS_OPS_MEMBER(type, name) type name{};
  CUTLASS_OPS_TUNING_FIELDS(CUTLASS_OPS_MEMBER)
#undef CUTLASS_OPS_MEMBER

  bool operator<(const TuningKey& other) const;
  bool operator==(const TuningKey& other) const { return !(*this < other || other < *this); }
};

TuningKey key_of(const Problem& problem);

inline bool is_tunable(const Problem& problem) { return !problem.gains_by_symmetry(); }

// What tells one plan of a problem from the others, apart from being triangular.
struct Choice {
  const Kernel* kernel;
  bool swap;
  Tile tile;
  Cluster cluster;
  int slices, stream_k_blocks;
  bool fused;
};

Choice choice_of(const Plan& plan);

// 0 for the plan that was chosen, and higher the more another plan of its kernel differs.
int differences(const Choice& choice, const Plan& plan);

// A choice, and the problems that it was measured to suit.
struct Entry : Choice {
  int64_t m, least_m, most_m;
  bool torch_wins = false;
};

class Tuning {
 public:
  // `entry.m` is that of the key.
  void add(TuningKey key, const Entry& entry, bool serves_range);

  // An exact entry goes before the nearest of those for a range. An epilogue that has no entry
  // takes that of its bare product, to be fused.
  std::optional<Entry> find(Problem problem) const;

  uint64_t serial = 0;

 private:
  std::map<TuningKey, Entry> exact_;
  std::multimap<TuningKey, Entry> ranges_;  // by keys with no M
};

}  // namespace cutlass_ops
