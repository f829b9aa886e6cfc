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

// The extents that share a scale, as in 1x128. M or N, and K, stand for all of them.
std::string spell(const Scaling& scaling, const char* outer) {
  const auto side = [](Scaling::Span span, const char* all) {
    return span == Scaling::all ? all : std::to_string(span == Scaling::one ? 1 : kScaleBlock);
  };
  // Marked strips run as squares do.
  return side(scaling.marked ? Scaling::block : scaling.outer, outer) + "x" + side(scaling.k, "K");
}

// As in k:1024+256.
std::string spell(const Segments& segments) {
  std::string text = segments.axis == Segments::k ? "k" : "n";
  for (int i = 0; i < segments.count; ++i)
    text += (i ? "+" : ":") + std::to_string(segments.extents[i]);
  return text;
}

}  // namespace

bool TuningKey::operator<(const TuningKey& other) const {
#define CUTLASS_OPS_COMPARE(type, name) \
  if (name != other.name) return name < other.name;
  CUTLASS_OPS_TUNING_FIELDS(CUTLASS_OPS_COMPARE)
#undef CUTLASS_OPS_COMPARE
  return false;
}

TuningKey key_of(const Problem& p) {
  TuningKey key{p.m, p.n, p.k, p.batch};
  key.c = p.has_whole_c();
  key.dtype = name_of(p.dtype());
  key.out_dtype = name_of(p.d.dtype);
  key.precision = name_of(p.precision);
  const Problem first = unfused(p);
  key.a = form_of(p.a, p.m, first.k);
  key.b = form_of(p.b, first.k, first.n);
  key.epilogue = p.epilogue.spec().name;
  key.activation = name_of(p.epilogue.activation);
  if (p.is_grouped()) key.groups = p.grouped == Grouped::in_m ? "m" : "k";
  if (p.segments.count > p.epilogue.accumulators()) key.segments = spell(p.segments);
  if (p.is_scaled()) key.a_scale = spell(p.a_scaling, "M"), key.b_scale = spell(p.b_scaling, "N");
  return key;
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
    key.m = 0;
    ranges_.emplace(key, entry);
  } else {
    exact_.emplace(key, entry);
  }
}

std::optional<Entry> Tuning::find(Problem problem) const {
  if (!is_tunable(problem)) return {};
  TuningKey key = key_of(problem);
  if (const auto own = exact_.find(key); own != exact_.end()) return own->second;
  const int64_t m = std::exchange(key.m, 0);
  std::optional<Entry> nearest;
  for (auto [at, end] = ranges_.equal_range(key); at != end; ++at) {
    const Entry& entry = at->second;
    const bool nearer = !nearest || std::abs(entry.m - m) < std::abs(nearest->m - m);
    if (entry.least_m <= m && m <= entry.most_m && nearer) nearest = entry;
  }
  if (nearest || problem.epilogue.is_linear() || problem.segments.count > 1) return nearest;
  problem.epilogue = {};
  std::optional<Entry> bare = find(problem);
  if (!bare || bare->swap || bare->slices > 1) return std::nullopt;
  bare->fused = true;
  return bare;
}

}  // namespace cutlass_ops
