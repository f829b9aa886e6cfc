#include "kernels/common/lanes.cuh"
#include "kernels/common/logits.cuh"
#include "kernels/common/output.cuh"
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/passes/passes.h"

namespace cutlass_ops {
namespace {

constexpr int kWarp = 32, kRowsPerBlock = 8;
// A row's factor cannot carry a weight of its probabilities that is nearer to zero.
constexpr float kLeastWeight = 1e-3f;

// By a warp: term * factor_at(col) - offset, with one factor for each vector.
template <class T, class FactorAt>
__device__ __forceinline__ void rewrite_row(T* terms, int cols, FactorAt factor_at, float offset) {
  constexpr int kRun = kVectorBytes / sizeof(T);
#pragma unroll 4
  for (int col = threadIdx.x * kRun; col < cols; col += kWarp * kRun) {
    const float factor = factor_at(col);
    auto& stored = *reinterpret_cast<Vector<T, kRun>*>(terms + col);
    Vector<float, kRun> run = convert<float>(stored);
    for (float& term : run.values) term = term * factor - offset;
    stored = convert<T>(run);
  }
}

// The entropy is the logarithm of the total over the highest term, plus the mean distance under it.
__device__ void finish_statistics(const Softmax& p, int row, float shift, float logit, float total,
                                  float loss) {
  const int tiles = ceil_div(p.n, p.tile_n);
  const auto of = [&](const View& view, int tile) {
    return *address_of<float>(view, 0, tile, row);
  };
  float most = logit, distances = 0, logits = 0;
#pragma unroll 4
  for (int tile = threadIdx.x; tile < tiles; tile += kWarp) most = fmaxf(most, of(p.rivals, tile));
  most = across_lanes<kWarp>(most, [](float x, float y) { return fmaxf(x, y); });
#pragma unroll 4
  for (int tile = threadIdx.x; tile < tiles; tile += kWarp) {
    distances +=
        (of(p.moments, tile) + fminf(most - of(p.rivals, tile), kFarthest) * of(p.sums, tile)) *
        exp2f(of(p.shifts, tile) - shift);
    logits += of(p.totals, tile);
  }
  const auto add = [](float x, float y) { return x + y; };
  distances =
      across_lanes<kWarp>(distances, add) + exp2f(logit - shift) * fminf(most - logit, kFarthest);
  logits = across_lanes<kWarp>(logits, add);
  if (threadIdx.x > 0) return;
  const bool leads = logit >= most;
  const float over_most = leads ? loss : logf(total * exp2f(shift - most));
  const float entropy = over_most + distances / total / kLog2E;
  const float found[] = {entropy < 0 ? 0 : entropy, float(leads), most / kLog2E + over_most,
                         logits / kLog2E / p.n};
  for (int i = 0; i < 4; ++i) p.losses[(i + 1) * int64_t(p.m) + row] = found[i];
}

// A warp takes a row. Usually it writes only the target's term, and leaves the rest to the factor.
template <class T, bool kCapped>
__global__ void __launch_bounds__(kWarp* kRowsPerBlock) merge_tile_sums(const Softmax p) {
  const int lane = threadIdx.x, row = blockIdx.x * kRowsPerBlock + threadIdx.y;
  const int tiles = ceil_div(p.n, p.tile_n);
  launch_dependents();
  wait_for_earlier_kernels();
  if (row >= p.m) return;
  if (p.bound && row >= *p.bound) {
    p.factors[row] = 0;
    return;
  }
  const auto shift_of = [&](int tile) { return *address_of<float>(p.shifts, 0, tile, row); };

  float least = INFINITY, shift = -INFINITY, others = 0;
#pragma unroll 4
  for (int tile = lane; tile < tiles; tile += kWarp) {
    least = fminf(least, shift_of(tile));
    shift = fmaxf(shift, shift_of(tile));
  }
  least = across_lanes<kWarp>(least, [](float x, float y) { return fminf(x, y); });
  shift = across_lanes<kWarp>(shift, [](float x, float y) { return fmaxf(x, y); });
#pragma unroll 4
  for (int tile = lane; tile < tiles; tile += kWarp) {
    others += *address_of<float>(p.sums, 0, tile, row) * exp2f(shift_of(tile) - shift);
  }
  others = across_lanes<kWarp>(others, [](float x, float y) { return x + y; });

  const Logits<kCapped> logits(p.scale, p.cap);
  const float logit = logits(p.target_accumulators[row]), own = exp2f(logit - shift),
              total = own + others;
  const float log_total = (shift + log2f(total)) / kLog2E;
  const float loss = own >= others ? log1pf(others / own) : (shift - logit + log2f(total)) / kLog2E;
  // The gradient of the logits is weight * probabilities, less the smoothed target.
  const float extra = 2 * p.z_loss * log_total, weight = 1 + extra;
  const float of_target =
      (own * (extra + p.smoothing) - others * (1 - p.smoothing)) * logits.slope(logit);
  const bool rewrites =
      least != shift || p.smoothing > 0 || p.row_grads || fabsf(weight) < kLeastWeight;
  if (lane == 0) {
    p.losses[row] = loss + p.z_loss * log_total * log_total;
    p.factors[row] = rewrites ? 1 : p.scale * weight / total;
  }
  if (p.rivals.data) finish_statistics(p, row, shift, logit, total, loss);
  if (!p.wants_gradient) return;

  T* const terms = address_of<T>(p.terms, 0, row, 0);
  const float outer = p.scale * (p.row_grads ? p.row_grads[row] : 1);
  const float spread = outer * p.smoothing / p.n;
  if (rewrites) {
    const auto factor_at = [&](int col) {
      return outer * weight / total * exp2f(shift_of(col / p.tile_n) - shift);
    };
    rewrite_row(terms, p.n, factor_at, spread);
    __syncwarp();
  }
  if (lane == 0) {
    terms[p.targets[row]] = T(rewrites ? outer * of_target / total - spread : of_target / weight);
  }
}

// A warp takes a row, and usually leaves its terms alone.
__global__ void __launch_bounds__(kWarp* kRowsPerBlock) balance(const TermBalance p) {
  // Leaves room for the activations that the product is multiplied by in bfloat16.
  constexpr float kLeastProduct = 0x1p-80f;
  const int lane = threadIdx.x, row = blockIdx.x * kRowsPerBlock + threadIdx.y;
  launch_dependents();
  wait_for_earlier_kernels();
  if (row >= p.rows) return;
  const float factor = p.factors[row], grad = p.row_grads[row];
  const float power = __uint_as_float(__float_as_uint(factor) & 0x7f800000);
  const bool moves = fabsf(factor * grad) < kLeastProduct && grad != 0 && power > 0 && power < 1;
  if (p.products && lane == 0) p.products[row] = (moves ? factor / power : factor) * grad;
  if (!moves) return;
  const float by = p.products ? power : 1 / power;
  rewrite_row(address_of<bf16>(p.terms, 0, row, 0), p.cols, [&](int) { return by; }, 0);
}

}  // namespace

cudaError_t balance_terms(const TermBalance& job, int device, cudaStream_t stream) {
  static DeviceFunction function(balance);
  const Grid grid{unsigned(ceil_div(job.rows, kRowsPerBlock)), dim3(kWarp, kRowsPerBlock)};
  return function.launch(grid, &job, device, stream);
}

cudaError_t finish_softmax(const Softmax& job, int device, cudaStream_t stream) {
  static DeviceFunction functions[2][2] = {
      {merge_tile_sums<f16, false>, merge_tile_sums<f16, true>},
      {merge_tile_sums<bf16, false>, merge_tile_sums<bf16, true>}};
  const Grid grid{unsigned(ceil_div(job.m, kRowsPerBlock)), dim3(kWarp, kRowsPerBlock)};
  return functions[job.terms.dtype == DType::bf16][job.cap > 0].launch(grid, &job, device, stream);
}

}  // namespace cutlass_ops
