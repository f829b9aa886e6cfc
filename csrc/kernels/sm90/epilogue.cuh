// The epilogue collective of every wgmma kernel. Result type, strides, alignment and c are run-time
// values, so one instantiation serves them all. Each warp works alone, through a ring of subtiles.
#pragma once

#include "cute/tensor.hpp"
#include "cutlass/pipeline/pipeline.hpp"
#include "kernels/common/runtime.h"
#include "kernels/common/subtile.cuh"

namespace cutlass_ops::sm90 {

template <class Row>
class Epilogue {
 public:
  using T = typename Row::Element;
  static constexpr int kTileM = Row::kTileM, kTileN = Row::kTileN, kRing = Row::kRing;
  static constexpr int kWarps = Row::kPingpong ? 4 : 8;
  using ElementC = T;
  using ElementD = T;
  using StrideC = cute::Stride<int64_t, int64_t, int64_t>;
  using StrideD = StrideC;
  using Policy = cute::TMA::CacheHintSm90;
  // Carries no data: it keeps the prefetch of c one tile ahead of the stores.
  using LoadPipeline = cutlass::PipelineTransactionAsync<1>;
  using LoadPipelineState = cutlass::PipelineState<1>;
  using PipelineStorage = LoadPipeline::SharedStorage;
  using StorePipeline = cutlass::PipelineTmaStore<1>;
  static constexpr bool RequiresTransactionBytes = false;

  struct TensorStorage {
    alignas(1024) char subtiles[kWarps][kRing][kSubtileBytes];
  };

  struct Params {
    CUtensorMap d_map;
    Policy d_policy;
    View d, c;
    float alpha, beta;
    int m, n;
    SubtileAccess access;
    bool d_by_tma, c_prefetched;
  };
  using Arguments = Params;

  static cudaError_t make_params(const Launch& launch, Params& params) {
    const auto& [d, c, alpha, beta] = launch.out;
    const int vector = kVectorBytes / size_of(d.dtype);
    params.d_policy = launch.streams_result ? Policy::EVICT_FIRST : Policy::EVICT_NORMAL;
    params.d = d;
    params.c = c;
    params.alpha = alpha;
    params.beta = beta;
    params.m = launch.m;
    params.n = launch.n;
    params.access = access_of(launch.out);
    // Whole vectors only, as CUTLASS too asks of a TMA store.
    params.d_by_tma = params.access.d_aligned && launch.n % vector == 0;
    params.c_prefetched = c.data && c.col_stride == 1 && c.row_stride != 0;
    if (!params.d_by_tma) return cudaSuccess;
    return encode_tensor_map(params.d_map, d, launch.batch * launch.slices, launch.m, launch.n,
                             {kSubtileRows, kSubtileRowBytes});
  }

  __device__ Epilogue(const Params& params, TensorStorage&) : params_(params) {}

  __device__ static void prefetch_tma_descriptors(const Params& params) {
    if (params.d_by_tma) cute::prefetch_tma_descriptor(&params.d_map);
  }

  template <class TileShape>
  __host__ __device__ static constexpr int get_load_pipe_increment(TileShape) {
    return 1;
  }

  template <class TileShape>
  __host__ __device__ static constexpr int get_store_pipe_increment(TileShape) {
    return 1;
  }

  __device__ bool is_producer_load_needed() const { return params_.c_prefetched; }

  // Runs on a producer warp: brings a tile of c into L2 while its product is computed.
  template <class ProblemShape, class TileShape, class Coord, class TiledMma>
  __device__ LoadPipelineState load(LoadPipeline pipeline, LoadPipelineState state, ProblemShape,
                                    TileShape, Coord tile, TiledMma, int lane, TensorStorage&,
                                    int = -1) {
    pipeline.producer_acquire(state);
    const int size = size_of(params_.c.dtype);
    const int row = cute::get<0>(tile) * kTileM, col = cute::get<1>(tile) * kTileN;
    const int rows = min(kTileM, params_.m - row), bytes = min(kTileN, params_.n - col) * size;
#pragma unroll 1
    for (int r = lane; r < rows; r += 32) {
      const char* start = static_cast<const char*>(params_.c.data) +
                          offset_of(params_.c, cute::get<3>(tile), row + r, col) * size;
#pragma unroll 1
      for (int byte = 0; byte < bytes; byte += 128) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(start + byte));
      }
    }
    pipeline.producer_commit(state);
    ++state;
    return state;
  }

  __device__ void load_tail(LoadPipeline, LoadPipelineState) {}

  template <class ProblemShape, class TileShape, class Coord, class Accumulators, class TiledMma,
            class StoreState>
  __device__ __forceinline__ auto store(LoadPipeline pipeline, LoadPipelineState state,
                                        StorePipeline, StoreState store_state, ProblemShape,
                                        TileShape, Coord tile, const Accumulators& sums, TiledMma,
                                        int thread, TensorStorage& storage, int = -1) {
    release_prefetcher(pipeline, state);
    store_tile(tile, sums, thread, storage);
    return cute::make_tuple(state, store_state);
  }

  // The other warp group of a ping-pong kernel uses the same ring next.
  template <class StoreState>
  __device__ auto store_tail(LoadPipeline, LoadPipelineState state, StorePipeline,
                             StoreState store_state) {
    cute::tma_store_wait<0>();
    return cute::make_tuple(state, store_state);
  }

 protected:
  enum class Terms { sums, scaled, with_c };

  // A warp has kWidth columns of every strip of rows.
  static constexpr int kWidth = Row::kWidth, kWarpsDown = kWarps * kWidth / kTileN;
  static constexpr int kStripRows = kWarpsDown * kSubtileRows;
  // The largest tiles leave no registers for unrolling, or for addresses hoisted out of loops.
  static constexpr bool kTight = kTileM * kTileN / (32 * kWarps) > 128;
  static constexpr int kUnroll = kTight ? 1 : 4;

  __device__ void release_prefetcher(LoadPipeline pipeline, LoadPipelineState& state) const {
    if (params_.c_prefetched) {
      pipeline.consumer_wait(state);
      pipeline.consumer_release(state);
    }
    ++state;
  }

  template <class Out, class Coord>
  __device__ __forceinline__ Subtile<Out> subtile_of(Coord tile, uint32_t index, int warp, int thread,
                                                 TensorStorage& storage) const {
    constexpr int kCols = Subtile<Out>::kCols, kAcross = ceil_div(kWidth, kCols);
    const int left = index % kAcross * kCols;
    const int down = kWidth < kTileN ? warp % kWarpsDown : warp;
    const int side = kWidth < kTileN ? warp / kWarpsDown * kWidth : 0;
    const int row = cute::get<0>(tile) * kTileM + index / kAcross * kStripRows + down * kSubtileRows;
    const int col = cute::get<1>(tile) * kTileN + side + left;
    return {storage.subtiles[warp][index % kRing],
            cute::get<3>(tile),
            row,
            col,
            min(int{kSubtileRows}, params_.m - row),
            min(min(kCols, kWidth - left), params_.n - col),
            kTight ? fresh_lane() : thread % 32};
  }

  template <class Coord, class Accumulators>
  __device__ __forceinline__ void store_tile(Coord tile, const Accumulators& sums, int thread,
                                             TensorStorage& storage) const {
    holds_wide<T>(params_.d) ? store_as<float>(tile, sums, thread, storage)
                             : store_as<T>(tile, sums, thread, storage);
  }

  template <class Out, class Coord, class Accumulators>
  __device__ __forceinline__ void store_as(Coord tile, const Accumulators& sums, int thread,
                                           TensorStorage& storage) const {
    constexpr int kCols = Subtile<Out>::kCols;
    constexpr int kAcross = ceil_div(kWidth, kCols), kSubtiles = kTileM / kStripRows * kAcross;
    const int warp = __shfl_sync(~0u, thread / 32, 0);
    const auto subtile_at = [&](int index) {
      return subtile_of<Out>(tile, index, warp, thread, storage);
    };

    const bool has_c = params_.c.data;
    cute::tma_store_wait<0>();
    __syncwarp();
    if (!has_c && params_.alpha == 1 && params_.d_by_tma && kWidth >= kCols) {
      // The usual case, with no branches. TMA leaves out what is past the result.
      cute::for_each(cute::make_int_sequence<kSubtiles>{}, [&](auto index) {
        // A last subtile that would be too narrow moves left, and repeats some columns.
        constexpr int kLeft = index % kAcross * kCols, kMoved = std::max(0, kLeft + kCols - kWidth);
        auto subtile = subtile_at(index);
        subtile.col -= kMoved;
        if (index >= kRing) {
          cute::tma_store_wait<kRing - 1>();
          __syncwarp();
        }
        stage_subtile<index / kAcross, kLeft - kMoved, Terms::sums>(subtile, sums);
        send_by_tma(subtile, params_.d_map, params_.d_policy);
        cute::tma_store_arrive();
      });
      return;
    }
    // Rolled, so that the address arithmetic is compiled once. Negative turns only fetch c.
#pragma unroll 1
    for (int index = has_c ? 1 - kRing : 0; index < kSubtiles; ++index) {
      if (index >= 0) {
        const auto subtile = subtile_at(index);
        if (has_c) {
          detail::wait_for_copies<kRing - 2>();
          __syncwarp();
        }
        if (!subtile.empty()) {
          stage<0, kSubtiles, kAcross>(index, subtile, sums, has_c);
          send(subtile);
        }
        cute::tma_store_arrive();
        has_c ? cute::tma_store_wait<1>() : cute::tma_store_wait<kRing - 1>();
        __syncwarp();
      }
      if (has_c) {
        if (index + kRing - 1 < kSubtiles) fetch_c(subtile_at(index + kRing - 1));
        detail::close_copy_group();
      }
    }
  }

  // Registers take only constant indices, so `index` is found by bisection.
  template <int kFirst, int kEnd, int kAcross, class Out, class Accumulators>
  __device__ __forceinline__ void stage(int index, const Subtile<Out>& subtile,
                                        const Accumulators& sums, bool has_c) const {
    if constexpr (kEnd - kFirst > 1) {
      constexpr int kMiddle = (kFirst + kEnd) / 2;
      index < kMiddle ? stage<kFirst, kMiddle, kAcross>(index, subtile, sums, has_c)
                      : stage<kMiddle, kEnd, kAcross>(index, subtile, sums, has_c);
    } else {
      constexpr int kStrip = kFirst / kAcross, kLeft = kFirst % kAcross * Subtile<Out>::kCols;
      has_c ? stage_subtile<kStrip, kLeft, Terms::with_c>(subtile, sums)
            : stage_subtile<kStrip, kLeft, Terms::scaled>(subtile, sums);
    }
  }

  template <int kStrip, int kLeft, Terms kTerms, class Out, class Accumulators>
  __device__ __forceinline__ void stage_subtile(const Subtile<Out>& subtile,
                                              const Accumulators& sums) const {
    constexpr int kGroups = std::min(Subtile<Out>::kCols + 0, kWidth - kLeft) / 16;
    const float* first = sums.data() + (kStrip * kWidth + kLeft) / 2;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      typename Subtile<Out>::Sums values;
#pragma unroll
      for (int i = 0; i < 8; ++i)
        values.values[i] = (kTerms == Terms::sums ? 1 : params_.alpha) * first[group * 8 + i];
      if constexpr (kTerms == Terms::with_c) subtile.add_group(group, params_.beta, values);
      subtile.write_group(group, values);
    }
  }

  template <class Out>
  __device__ __forceinline__ void fetch_c(const Subtile<Out>& subtile) const {
    if (subtile.empty()) return;
    subtile.template fetch<T, kUnroll>(params_.c, params_.access, params_.n - subtile.col);
  }

  template <class Out>
  __device__ __forceinline__ void send(const Subtile<Out>& subtile) const {
    // TMA writes the whole width of a subtile, which must not reach into the next tile.
    const bool fills_box = kWidth % Subtile<Out>::kCols == 0 || subtile.cols == Subtile<Out>::kCols ||
                           subtile.col + subtile.cols == params_.n;
    if (params_.d_by_tma && fills_box) return send_by_tma(subtile, params_.d_map, params_.d_policy);
    __syncwarp();
    subtile.template store<kUnroll>(params_.d, params_.access);
  }

  template <class Out>
  __device__ __forceinline__ static void send_by_tma(const Subtile<Out>& subtile,
                                                     const CUtensorMap& map,
                                                     Policy policy = Policy::EVICT_NORMAL) {
    cute::tma_store_fence();
    __syncwarp();
    if (subtile.lane == 0) {
      // CuTe's store takes no L2 policy.
      asm volatile(
          "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint"
          " [%0, {%2, %3, %4}], [%1], %5;" ::"l"(&map),
          "r"(cute::cast_smem_ptr_to_uint(subtile.staging)), "r"(subtile.col), "r"(subtile.row),
          "r"(subtile.matrix), "l"(uint64_t(policy))
          : "memory");
    }
  }

  const Params& params_;
};

}  // namespace cutlass_ops::sm90
