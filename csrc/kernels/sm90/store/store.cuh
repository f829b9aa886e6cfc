// Settles on the host which way a result takes: the plain store, or the driver of epilogues.
#pragma once

#include "kernels/sm90/epilogues/linear.cuh"
#include "kernels/sm90/row_major.cuh"
#include "kernels/sm90/store/fused_store.cuh"
#include "kernels/sm90/store/linear_store.cuh"

namespace cutlass_ops::sm90 {

template <class Row>
class Store {
  using T = typename Row::Element;
  using Tile = StagedTile<Row>;
  using Policy = typename Tile::Policy;
  using Spec = typename Row::Spec;

 public:
  static constexpr bool kFuses = !std::is_same_v<Spec, spec::Linear>;
  static constexpr bool kMostlyFuses = Row::kVariant;
  using Params = typename Tile::Params;
  using Storage = typename Tile::Storage;
  using Leftover = typename LinearStore<Row>::Leftover;

  static cudaError_t make_params(const Launch& launch, Params& params) {
    const auto& [d, c, alpha, beta] = launch.out;
    const bool is_linear = launch.epilogue.is_linear();
    params.d_policy = launch.streams_result ? Policy::EVICT_FIRST : Policy::EVICT_NORMAL;
    params.d = d;
    params.c = c;
    params.alpha = alpha;
    // With no c, a zero that leaves the sign of any other.
    params.beta = c.data ? beta : -0.0;
    params.m = launch.m;
    params.n = launch.n;
    params.tile_n = launch.tile.n;
    params.outer = outer_coordinate(launch.grouped);
    params.access = access_of(launch.out);
    params.activation = launch.epilogue.activation;
    // Whole vectors only, as CUTLASS too asks of a TMA store.
    const int64_t cols =
        is_linear ? launch.n : round_up(launch.n / Spec::kAccumulators, kVectorBytes / sizeof(T));
    params.d_by_tma = params.access.d_aligned && cols * size_of(d.dtype) % kVectorBytes == 0;
    params.d_transposed =
        launch.mirrors_tiles ||
        (!params.d_by_tma && params.access.d_by_columns &&
         launch.m * size_of(d.dtype) % kVectorBytes == 0 && (!c.data || c.col_stride == 0));
    // A fused epilogue fetches far enough ahead by itself. More would push the operands out of L2.
    // Block scales take the warp that would prefetch.
    params.c_prefetched =
        has_matrix_c(params) && !launch.joined && is_linear && !has_block_scales(launch);
    params.only_bias = is_linear && !Row::kVariant && params.access.c_aligned && params.d_by_tma &&
                       size_of(d.dtype) == sizeof(T) && c.row_stride == 0 && c.batch_stride == 0 &&
                       alpha == 1 && beta == 1 && launch.tile.n == Row::kTileN && !launch.joined &&
                       !launch.is_grouped();
    params.fused = !is_linear || params.only_bias;
    params.c_by_group = launch.grouped == Grouped::in_m;
    // To prefetch the old values would only push the operands out of L2.
    params.adds = launch.extras.adds_in_place;
    if (params.adds && !(Tile::kMayAdd && params.d_by_tma != params.d_transposed))
      return cudaErrorInvalidValue;
    params.saves = launch.epilogue.saves;
    params.discards = launch.extras.discards_result;
    const auto encode = [&](CUtensorMap& map, const View& view, int box_rows) {
      const Layout layout = params.d_by_tma ? Layout::row : Layout::col;
      auto stored = row_major(view, layout, launch.batch * launch.stored_slices(), launch.m, cols);
      if (Tile::kInWindows) stored = from_true_start(stored, launch.grouped);
      const detail::Box box{box_rows, kSubtileRowBytes, false, params.adds};
      return detail::encode_tensor_map(map, stored, box);
    };
    if (params.d_transposed) {
      if (auto error = encode(params.transposed_map, d, Tile::kBoxCols)) return error;
    }
    if (params.d_by_tma) {
      if (auto error = encode(params.maps[0], d, kSubtileRows)) return error;
    }
    if (is_linear) return cudaSuccess;

    const Fused& fields = *launch.extras.fused;
    std::copy_n(fields.scalars, Spec::kScalars, params.scalars);
    std::copy_n(fields.outputs, Tile::kOutputViews, params.outputs);
    for (int place = 0; place < Spec::Inputs::kSize; ++place) {
      params.inputs[place] = in_windows(fields.inputs[place], launch);
    }
    for (int place = 1; place < Spec::Outputs::kSize; ++place) {
      const int map = Spec::Outputs::staged(place);
      if (map == Spec::Outputs::staged(place + 1) || !fields.outputs[place].data) continue;
      if (auto error =
              encode(params.maps[map], in_windows(fields.outputs[place], launch), kSubtileRows))
        return error;
    }
    return cudaSuccess;
  }

  __device__ static void prefetch_descriptors(const Params& params) {
    if (params.d_by_tma) cute::prefetch_tma_descriptor(params.maps);
    if (params.d_transposed) cute::prefetch_tma_descriptor(&params.transposed_map);
  }

  __host__ __device__ static bool has_matrix_c(const Params& p) {
    return p.c.data && p.c.col_stride == 1 && p.c.row_stride != 0;
  }

  // Runs on one warp: brings a tile of c into L2 while its product is computed.
  __device__ static void prefetch_c(const Params& p, const WorkTile& work) {
    const int size = holds_wide<T>(p.c) ? sizeof(float) : 2;
    const int rows = min(Row::kTileM, p.m - work.m0), bytes = min(p.tile_n, p.n - work.n0) * size;
#pragma unroll 1
    for (int row = threadIdx.x % 32; row < rows; row += 32) {
      const char* start = static_cast<const char*>(p.c.data) +
                          offset_of(p.c, work.out_matrix, work.m0 + row, work.n0) * size;
#pragma unroll 1
      for (int byte = 0; byte < bytes; byte += 128) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(start + byte));
      }
    }
  }

  __device__ Store(const Params& params, Storage& storage, const WorkTile& work, int thread)
      : tile_(params, storage, work, thread) {}

  template <bool kFused>
  __device__ __forceinline__ void run(const float* sums, Leftover& leftover) const {
    const Params& p = tile_.params();
    if constexpr (!kFused) {
      LinearStore<Row>(tile_).run(sums, leftover);
    } else if (!Row::kVariant && p.only_bias) {
      if constexpr (!Row::kVariant) FusedStore<Row, epilogues::Linear>(tile_).run(sums);
    } else {
      Spec::Activations::with(p.activation, [&](auto activation) __attribute__((always_inline)) {
        FusedStore<Row, typename Row::template Functor<activation>>(tile_).run(sums);
      });
    }
  }

  __device__ __forceinline__ void finish(Leftover& leftover) const {
    LinearStore<Row>(tile_).finish(leftover);
  }

 private:
  const Tile tile_;
};

}  // namespace cutlass_ops::sm90
