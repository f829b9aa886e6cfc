// Lets fit_costs.py evaluate the cost model with other constants. It supplies constants.inc.
#include <cstdio>

#include "core/cost.h"
#include "core/cost_constants.h"
#include "core/select.h"

using namespace cutlass_ops;

namespace {

double* const kConstants[] = {
#include "constants.inc"
};

const Menu& menu = compiled_menu();
std::map<double, Device> cards;
const Device* card;
Problem problem;
std::vector<Plan> plans;
std::vector<std::tuple<Plan, Problem, const Device*>> kept;

}  // namespace

extern "C" {

double* constant(int index) { return kConstants[index]; }

// An H100 or an H200, which differ in their memory.
void use_card(double peak_dram_bytes_per_us) {
  const Device like = *typical_device(90);
  card = &(cards[peak_dram_bytes_per_us] =
               real_device("H100", like.arch, like.sm_count, like.shared_bytes, like.l2_bytes,
                           peak_dram_bytes_per_us));
}

// Lists the plans of a problem with contiguous operands, and returns their number.
int list_plans(int64_t batch, int64_t m, int64_t n, int64_t k, DType dtype, DType out_dtype,
               Precision precision, bool a_by_column, bool b_by_column, bool has_c) {
  const int64_t a[] = {batch, m, k, m * k, a_by_column ? 1 : k, a_by_column ? m : 1};
  const int64_t b[] = {batch, k, n, k * n, b_by_column ? 1 : n, b_by_column ? k : 1};
  const int64_t d[] = {batch, m, n, m * n, n, 1};
  const Strided result{d, d + 3, 3, 0, out_dtype};
  problem = describe({a, a + 3, 3, 0, dtype}, {b, b + 3, 3, 0, dtype},
                     has_c ? std::optional(result) : std::nullopt, result, precision);
  plans = candidates(menu, problem, *card, {});
  return plans.size();
}

// A listed plan, as time_plans.py spells it.
const char* key_of_plan(int index) {
  static char text[256];
  const Plan& plan = plans[index];
  const auto [kernel, swap, tile, cluster, slices, stream_k, fused] = choice_of(plan);
  std::snprintf(text, sizeof text, "%s %d %d %d %d %d %d %d %d %d %d %d", kernel->name, swap,
                tile.m, tile.n, tile.k, tile.matrices, cluster.m, cluster.n, slices, stream_k,
                plan.a.in_workspace() + plan.b.in_workspace(), plan.joined);
  return text;
}

bool is_avoided(int index) { return copies_needlessly(plans[index], plans[index].seen(problem)); }

void keep(int index) { kept.push_back({plans[index], plans[index].seen(problem), card}); }

void estimate(const int64_t* indices, int64_t count, double* microseconds) {
  for (int64_t i = 0; i < count; ++i) {
    const auto& [plan, seen, device] = kept[indices[i]];
    microseconds[i] = estimate_microseconds(plan, seen, *device);
  }
}
}
