#include "core/tuning.h"

#include <tuple>
#include <utility>

#include "core/smem_layout.h"

namespace cutlass_ops {
namespace {

std::string form_of(const Matrix& matrix, int64_t rows, int64_t cols) {
  const std::optional<Layout> layout = major_order(matrix, rows, cols);
  if (!layout || matrix.scattered) return "strided";
  return std::string(name_of(*layout)) +
         (strides_aligned(matrix, kVectorBytes) ? "" : "-unaligned");
}

}  // namespace

TuningKey key_of(const Problem& p) {
  const bool whole_c = p.has_c && p.c.row_stride != 0 && p.c.col_stride != 0;
  return {name_of(p.dtype()),
          name_of(p.d.dtype),
          name_of(p.precision),
          p.batch,
          p.m,
          p.n,
          p.k,
          form_of(p.a, p.m, p.k),
          form_of(p.b, p.k, p.n),
          whole_c,
          name_of(p.epilogue.activation),
          p.epilogue.op == Epilogue::Op::backpropagate};
}

Choice choice_of(const Plan& plan) {
  return {plan.kernel,  plan.swap,   plan.tile,
          plan.cluster, plan.slices, plan.stream_k.shares * plan.cluster.size(),
          plan.fused};
}

int differences(const Choice& choice, const Plan& plan) {
  const Choice other = choice_of(plan);
  const auto cluster = [](const Choice& c) { return std::tie(c.cluster.m, c.cluster.n); };
  return 32 * (choice.fused != other.fused) + 16 * (choice.swap != other.swap) +
         8 * (choice.slices != other.slices) + 4 * !(choice.tile == other.tile) +
         2 * (cluster(choice) != cluster(other)) +
         (choice.stream_k_blocks != other.stream_k_blocks);
}

void Tuning::add(TuningKey key, const Entry& entry, bool serves_range) {
  if (serves_range) {
    std::get<kPlaceOfM>(key) = 0;
    ranges_.emplace(key, entry);
  } else {
    exact_.emplace(key, entry);
  }
}

std::optional<Entry> Tuning::find(Problem problem) const {
  if (!is_tunable(problem)) return {};
  TuningKey key = key_of(problem);
  if (const auto own = exact_.find(key); own != exact_.end()) return own->second;
  const int64_t m = std::exchange(std::get<kPlaceOfM>(key), 0);
  std::optional<Entry> nearest;
  for (auto [at, end] = ranges_.equal_range(key); at != end; ++at) {
    const Entry& entry = at->second;
    const bool nearer = !nearest || std::abs(entry.m - m) < std::abs(nearest->m - m);
    if (entry.least_m <= m && m <= entry.most_m && nearer) nearest = entry;
  }
  if (nearest || problem.epilogue.op == Epilogue::Op::linear) return nearest;
  problem.epilogue = {};
  std::optional<Entry> bare = find(problem);
  if (!bare || bare->swap || bare->slices > 1) return std::nullopt;
  bare->fused = true;
  return bare;
}

}  // namespace cutlass_ops
