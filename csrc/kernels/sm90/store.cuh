// The store driver of every wgmma kernel. It settles on the host which way a result takes.
#pragma once

#include "kernels/sm90/epilogues/activation.cuh"
#include "kernels/sm90/epilogues/exponentials.cuh"
#include "kernels/sm90/epilogues/gate.cuh"
#include "kernels/sm90/fused_store.cuh"
#include "kernels/sm90/linear_store.cuh"
#include "kernels/sm90/row_major.cuh"

namespace cutlass_ops::sm90 {

template <class Row>
class Store {
  using T = typename Row::Element;
  using Tile = StagedTile<Row>;
  using Policy = typename Tile::Policy;

 public:
  static constexpr bool kFuses = Row::kFusedOp != Epilogue::Op::linear;
  using Params = typename Tile::Params;
  using Storage = typename Tile::Storage;
  using Leftover = typename LinearStore<Row>::Leftover;

  static cudaError_t make_params(const Launch& launch, Params& params) {
    const auto& [d, c, alpha, beta] = launch.out;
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
    const int64_t cols = launch.epilogue.is_padded() ? round_up(launch.n, kVectorBytes / sizeof(T))
                                                     : launch.n / launch.epilogue.products();
    params.d_by_tma = params.access.d_aligned && cols * size_of(d.dtype) % kVectorBytes == 0;
    params.d_transposed =
        launch.mirrors_tiles ||
        (!params.d_by_tma && params.access.d_by_columns &&
         launch.m * size_of(d.dtype) % kVectorBytes == 0 && (!c.data || c.col_stride == 0));
    // A fused epilogue fetches far enough ahead by itself. More would push the operands out of L2.
    // Block scales take the warp that would prefetch.
    params.c_prefetched = c.data && c.col_stride == 1 && c.row_stride != 0 && !launch.joined &&
                          launch.epilogue.op == Epilogue::Op::linear && !has_block_scales(launch);
    // A plain bias is also cheaper from registers than as a c.
    params.fused =
        launch.epilogue.op != Epilogue::Op::linear ||
        (!Row::kVariant && params.access.c_aligned && params.d_by_tma &&
         size_of(d.dtype) == sizeof(T) && c.row_stride == 0 && c.batch_stride == 0 && alpha == 1 &&
         beta == 1 && launch.tile.n == Row::kTileN && !launch.joined && !launch.is_grouped());
    params.c_by_group = launch.grouped == Grouped::in_m;
    params.keeps = launch.epilogue.keeps_inputs;
    if constexpr (Row::kVariant) {
      const Extras& extras = launch.extras;
      params.variant = {const_cast<void*>(extras.paired), launch.scratch, extras.softmax};
    }
    const Layout layout = params.d_by_tma ? Layout::row : Layout::col;
    auto stored = row_major(d, layout, launch.batch * launch.stored_slices(), launch.m, cols);
    const auto encode = [&](CUtensorMap& map, int box_rows) {
      const auto seen = Tile::kInWindows ? from_true_start(stored, launch.grouped) : stored;
      return detail::encode_tensor_map(map, seen, {box_rows, kSubtileRowBytes});
    };
    if (params.d_transposed) {
      if (auto error = encode(params.transposed_map, Tile::kBoxCols)) return error;
    }
    for (int output = 0; output < params.d_by_tma + launch.epilogue.further_outputs(); ++output) {
      if (output > 0) stored.data = launch.extras.outputs[output - 1];
      if (auto error = encode(params.maps[output], kSubtileRows)) return error;
    }
    return cudaSuccess;
  }

  __device__ static void prefetch_descriptors(const Params& params) {
    if (params.d_by_tma) cute::prefetch_tma_descriptor(params.maps);
    if (params.d_transposed) cute::prefetch_tma_descriptor(&params.transposed_map);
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
    const auto store = [&](auto functor) { FusedStore<Row>(tile_).run(functor, sums); };
    if constexpr (!kFused) {
      LinearStore<Row>(tile_).run(sums, leftover);
    } else if constexpr (Row::kFusedOp == Epilogue::Op::exponentiate) {
      const Softmax& softmax = p.variant.softmax;
      TileSum* const own =
          static_cast<TileSum*>(p.variant.scratch) + int64_t(tile_.work().n0 / Row::kTileN) * p.m;
      softmax.cap > 0 ? store(Exponentials<T, true>(softmax, own, p.n))
                      : store(Exponentials<T, false>(softmax, own, p.n));
    } else {
      with_functor<Row::kFusedOp>(p.activation, store);
    }
  }

  __device__ __forceinline__ void finish(Leftover& leftover) const {
    LinearStore<Row>(tile_).finish(leftover);
  }

 private:
  const Tile tile_;
};

}  // namespace cutlass_ops::sm90
