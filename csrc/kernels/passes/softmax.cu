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

// The values of a tile lie row by row, so neighbouring threads take the block's rows, and every
// kRowsPerBlock-th thread shares one.
class RowOfTiles {
 public:
  __device__ explicit RowOfTiles(const Softmax& p)
      : row(blockIdx.x * kRowsPerBlock + threadIdx.x % kRowsPerBlock),
        counts(row < p.m && (!p.bound || row < *p.bound)),
        is_first(threadIdx.y == 0 && threadIdx.x < kRowsPerBlock),
        tiles_(counts ? ceil_div(p.n, p.tile_n) : 0) {}

  template <class Visit>
  __device__ __forceinline__ void for_own_tiles(Visit visit) const {
    const int first = (threadIdx.y * kWarp + threadIdx.x) / kRowsPerBlock;
#pragma unroll 4
    for (int tile = first; tile < tiles_; tile += kWarp)
      visit([&](const View& view) { return *address_of<float>(view, 0, tile, row); });
  }

  __device__ static float sum(float value) {
    return merged(value, [](float x, float y) { return x + y; });
  }
  __device__ static float max(float value) {
    return merged(value, [](float x, float y) { return fmaxf(x, y); });
  }

  const int row;
  const bool counts, is_first;

 private:
  template <class Merge>
  __device__ static float merged(float value, Merge merge) {
    __shared__ float of_warps[kRowsPerBlock][kRowsPerBlock];
    for (int gap = kRowsPerBlock; gap < kWarp; gap *= 2)
      value = merge(value, __shfl_xor_sync(~0u, value, gap));
    __syncthreads();
    if (threadIdx.x < kRowsPerBlock) of_warps[threadIdx.y][threadIdx.x] = value;
    __syncthreads();
    value = of_warps[0][threadIdx.x % kRowsPerBlock];
    for (int warp = 1; warp < kRowsPerBlock; ++warp)
      value = merge(value, of_warps[warp][threadIdx.x % kRowsPerBlock]);
    return value;
  }

  const int tiles_;
};

// The entropy is the logarithm of the total over the highest term, plus the mean distance under it.
__device__ void finish_statistics(const Softmax& p, const RowOfTiles& tiles, float shift,
                                  float logit, float total, float loss) {
  float most = logit, distances = 0, logits = 0;
  tiles.for_own_tiles([&](auto of) { most = fmaxf(most, of(p.rivals)); });
  most = tiles.max(most);
  tiles.for_own_tiles([&](auto of) {
    distances += (of(p.moments) + fminf(most - of(p.rivals), kFarthest) * of(p.sums)) *
                 exp2f(of(p.shifts) - shift);
    logits += of(p.totals);
  });
  distances = tiles.sum(distances) + exp2f(logit - shift) * fminf(most - logit, kFarthest);
  logits = tiles.sum(logits);
  if (!tiles.counts || !tiles.is_first) return;
  const bool leads = logit >= most;
  const float over_most = leads ? loss : logf(total * exp2f(shift - most));
  const float entropy = over_most + distances / total / kLog2E;
  const float found[] = {entropy < 0 ? 0 : entropy, float(leads), most / kLog2E + over_most,
                         logits / kLog2E / p.n};
  for (int i = 0; i < 4; ++i) p.losses[(i + 1) * int64_t(p.m) + tiles.row] = found[i];
}

// Usually it writes only the target's term, and leaves the rest to the factor.
template <class T, bool kCapped>
__global__ void __launch_bounds__(kWarp* kRowsPerBlock) merge_tile_sums(const Softmax p) {
  launch_dependents();
  wait_for_earlier_kernels();
  const RowOfTiles tiles(p);
  float least = INFINITY, shift = -INFINITY, others = 0;
  tiles.for_own_tiles([&](auto of) {
    least = fminf(least, of(p.shifts));
    shift = fmaxf(shift, of(p.shifts));
  });
  least = -tiles.max(-least), shift = tiles.max(shift);
  tiles.for_own_tiles([&](auto of) { others += of(p.sums) * exp2f(of(p.shifts) - shift); });
  others = tiles.sum(others);

  const Logits<kCapped> logits(p.scale, p.cap);
  const float logit = logits(tiles.counts ? p.target_accumulators[tiles.row] : 0);
  const float own = exp2f(logit - shift), total = own + others;
  const float log_total = (shift + log2f(total)) / kLog2E;
  const float loss = own >= others ? log1pf(others / own) : (shift - logit + log2f(total)) / kLog2E;
  // The gradient of the logits is weight * probabilities, less the smoothed target.
  const float extra = 2 * p.z_loss * log_total, weight = 1 + extra;
  const float of_target =
      (own * (extra + p.smoothing) - others * (1 - p.smoothing)) * logits.slope(logit);
  const bool rewrites =
      least != shift || p.smoothing > 0 || p.row_grads || fabsf(weight) < kLeastWeight;
  if (tiles.is_first && tiles.row < p.m) {
    if (tiles.counts) p.losses[tiles.row] = loss + p.z_loss * log_total * log_total;
    p.factors[tiles.row] = !tiles.counts ? 0 : rewrites ? 1 : p.scale * weight / total;
  }
  if (p.rivals.data) finish_statistics(p, tiles, shift, logit, total, loss);

  // From here a warp takes a row, whose values its lane of the same number has.
  const auto of_row = [](auto value) { return __shfl_sync(~0u, value, threadIdx.y); };
  if (!p.wants_gradient || !of_row(int(tiles.counts))) return;
  const int row = of_row(tiles.row);
  T* const terms = address_of<T>(p.terms, 0, row, 0);
  float term = of_row(of_target / weight);
  if (of_row(int(rewrites))) {
    const float outer = p.scale * (p.row_grads ? p.row_grads[row] : 1);
    const float spread = outer * p.smoothing / p.n, factor = outer * of_row(weight) / of_row(total);
    const float row_shift = of_row(shift);
    term = outer * of_row(of_target) / of_row(total) - spread;
    const auto factor_at = [&](int col) {
      return factor * exp2f(*address_of<float>(p.shifts, 0, col / p.tile_n, row) - row_shift);
    };
    rewrite_row(terms, p.n, factor_at, spread);
    __syncwarp();
  }
  if (threadIdx.x == 0) terms[p.targets[row]] = T(term);
}

// A block takes a row.
__global__ void __launch_bounds__(kWarp* kRowsPerBlock) clear_rows(const IgnoredRows p) {
  launch_dependents();
  wait_for_earlier_kernels();
  const bool counts = p.targets[blockIdx.x * p.target_stride] != p.ignore_index;
  const int64_t first = blockIdx.x * p.row_halves;
#pragma unroll 4
  for (int64_t i = first + threadIdx.x; i < first + p.row_halves; i += kWarp * kRowsPerBlock)
    p.copy[i] = counts ? p.rows[i] : 0;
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

cudaError_t clear_ignored(const IgnoredRows& job, int device, cudaStream_t stream) {
  static DeviceFunction function(clear_rows);
  return function.launch({unsigned(job.count), kWarp * kRowsPerBlock}, &job, device, stream);
}

cudaError_t finish_softmax(const Softmax& job, int device, cudaStream_t stream) {
  static DeviceFunction functions[2][2] = {
      {merge_tile_sums<f16, false>, merge_tile_sums<f16, true>},
      {merge_tile_sums<bf16, false>, merge_tile_sums<bf16, true>}};
  const Grid grid{unsigned(ceil_div(job.m, kRowsPerBlock)), dim3(kWarp, kRowsPerBlock)};
  return functions[job.terms.dtype == DType::bf16][job.cap > 0].launch(grid, &job, device, stream);
}

}  // namespace cutlass_ops
