// Plans that a user has measured to be the best, which take the place of the cost model's.
#pragma once

#include <map>
#include <tuple>

#include "core/plan.h"

namespace cutlass_ops {

// What a tuning file knows of a problem, so its meaning must never change: dtype, result dtype,
// precision, batch, M, N, K, the forms of a and b, whether c is a whole matrix, the activation,
// and whether that goes backward.
using TuningKey = std::tuple<std::string, std::string, std::string, int64_t, int64_t, int64_t,
                             int64_t, std::string, std::string, bool, std::string, bool>;

constexpr int kPlaceOfM = 4;

TuningKey key_of(const Problem& problem);

inline bool is_tunable(const Problem& problem) {
  const Epilogue& epilogue = problem.epilogue;
  return (epilogue.op == Epilogue::Op::linear || epilogue.is_activation()) &&
         !problem.is_grouped() && !problem.is_scaled() && !problem.gains_by_symmetry();
}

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

  // An exact entry goes before the nearest of those for a range. An activation that has no entry
  // takes that of its bare product, to be fused.
  std::optional<Entry> find(Problem problem) const;

  uint64_t serial = 0;

 private:
  std::map<TuningKey, Entry> exact_;
  std::multimap<TuningKey, Entry> ranges_;  // by keys with no M
};

}  // namespace cutlass_ops
