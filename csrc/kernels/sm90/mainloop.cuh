// Replaces the loads of a CUTLASS wgmma mainloop, so that the cluster's shape and the slices of K
// are run-time values: one instantiation then serves what would take dozens.
#pragma once

#include "cute/tensor.hpp"
#include "cutlass/fast_math.h"
#include "cutlass/pipeline/pipeline.hpp"
#include "kernels/common/runtime.h"

namespace cutlass_ops::sm90 {

// One operand's stage: kChunks chunks of kLines swizzled lines, as CUTLASS lays it out. The blocks
// that share it each load some lines of every chunk, and multicast them.
template <class T, class Atom, int kExtent, int kDepth, bool kMajorK>
struct TmaOperand {
  static constexpr int kLength = cute::size<kMajorK ? 1 : 0>(Atom{});
  static constexpr int kLines = kMajorK ? kExtent : kDepth;
  static constexpr int kChunks = (kMajorK ? kDepth : kExtent) / kLength;
  static constexpr int kLineBytes = kLength * sizeof(T), kBytes = kChunks * kLines * kLineBytes;
  static_assert(kLines <= 256 && kLines * kLineBytes % (128 * kMaxClusterSide) == 0);

  // `view` has a row for each value of M or N, and a column for each value of K.
  cudaError_t describe(const View& view, const Launch& launch, int64_t extent, int sharers,
                       bool as_tf32) {
    own_lines = kLines / sharers;
    end = extent;
    return encode_tensor_map(map, kMajorK ? view : transposed(view), launch.batch,
                             kMajorK ? extent : launch.k, kMajorK ? launch.k : extent,
                             {own_lines, kLineBytes, as_tf32});
  }

  __device__ __forceinline__ void load(void* stages, int stage, uint64_t* barrier, int sharer,
                                       uint16_t sharers, int tile, int step, int matrix) const {
    constexpr auto kHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    const int first = sharer * own_lines;
    char* const start = static_cast<char*>(stages) + stage * kBytes + first * kLineBytes;
    // Unsigned, because the last slice's steps past K can pass 2^31. TMA reads zeros there.
    const unsigned k = unsigned(step) * kDepth, index = unsigned(tile) * kExtent;
    const unsigned line = kMajorK ? inside(index + first) : k + first;
    const auto each_chunk = [&](auto copy) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const unsigned along = kMajorK ? k + chunk * kLength : inside(index + chunk * kLength);
        copy(start + chunk * kLines * kLineBytes, int(along), int(line), matrix);
      }
    };
    if (own_lines == kLines) {
      each_chunk([&](auto... box) { cute::SM90_TMA_LOAD_3D::copy(&map, barrier, kHint, box...); });
    } else {
      each_chunk([&](auto... box) {
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, barrier, sharers, kHint, box...);
      });
    }
  }

  // TMA is far slower to fill a box with zeros than to load it. One that starts past M or N feeds
  // only sums that are never stored, so it loads the first box instead.
  __device__ __forceinline__ unsigned inside(unsigned index) const {
    return index < end ? index : 0;
  }

  CUtensorMap map;
  int own_lines;
  unsigned end;  // of M or N
};

// The kernel sees a batch of matrices one slice deep; the tensor maps describe the real operands.
// TMA fills what the last slice reads past K with zeros.
template <class Row, class Math>
struct Mainloop : Math {
  using T = typename Row::Element;
  using A = TmaOperand<T, typename Math::SmemLayoutAtomA, Row::kTileM, Row::kTileK,
                       Row::kLayoutA == Layout::row>;
  using B = TmaOperand<T, typename Math::SmemLayoutAtomB, Row::kTileN, Row::kTileK,
                       Row::kLayoutB == Layout::col>;
  using PipelineState = typename Math::PipelineState;
  using TensorStorage = typename Math::TensorStorage;

  struct Params {
    static constexpr uint32_t tma_transaction_bytes = A::kBytes + B::kBytes;
    A a;
    B b;
    cutlass::FastDivmod slices;
    int tiles_between_slices, tiles_between_steps;
    Cluster cluster;
    uint32_t first_row;  // the blocks of a cluster whose place along M is 0, as a mask of ranks
  };

  struct MainloopPipeline : Math::MainloopPipeline {
    using Base = typename Math::MainloopPipeline;
    template <class StaticShape>
    __device__ MainloopPipeline(typename Base::SharedStorage& storage, typename Base::Params params,
                                StaticShape)
        : Base(storage, params,
               cute::make_shape(int(cute::cluster_shape().x), int(cute::cluster_shape().y), 1)) {}
  };

  static cudaError_t make_params(const Launch& launch, Params& params) {
    // Where K is the outer dimension of both operands, slices that take turns read memory in order.
    constexpr bool kInterleaved = Row::kLayoutA == Layout::col && Row::kLayoutB == Layout::row;
    params.slices = launch.slices;
    params.tiles_between_slices = kInterleaved ? 1 : ceil_div(launch.slice_k, Row::kTileK);
    params.tiles_between_steps = kInterleaved ? launch.slices : 1;
    params.cluster = launch.cluster;
    params.first_row = 0;
    for (int n = 0; n < launch.cluster.n; ++n) params.first_row |= 1 << n * launch.cluster.m;

    constexpr bool kRounds = sizeof(T) == 4 && !Row::kThreeProducts;
    if (auto error = params.a.describe(launch.a, launch, launch.m, launch.cluster.n, kRounds)) {
      return error;
    }
    return params.b.describe(transposed(launch.b), launch, launch.n, launch.cluster.m, kRounds);
  }

  __device__ static void prefetch_tma_descriptors(const Params& params) {
    cute::prefetch_tma_descriptor(&params.a.map);
    cute::prefetch_tma_descriptor(&params.b.map);
  }

  // The kernel asks these only for their shapes.
  template <class ProblemShape>
  __device__ auto load_init(const ProblemShape& problem, const Params&) const {
    const auto [m, n, k, matrices] = problem;
    const auto tiles = cute::make_layout(
        cute::make_shape(1, 1, 1, cute::ceil_div(k, cute::Int<Row::kTileK>{}), matrices));
    const auto tensor = cute::make_tensor(cute::counting_iterator<int>(0), tiles);
    return cute::make_tuple(tensor, tensor);
  }

  template <class Inputs, class Coord, class KTileIterator>
  __device__ __forceinline__ void load(const Params& params, MainloopPipeline pipeline,
                                       PipelineState state, const Inputs&, const Coord& tile,
                                       KTileIterator k_tile, int steps, int, uint32_t,
                                       TensorStorage& storage) {
    int matrix, slice;
    params.slices(matrix, slice, cute::get<3>(tile));
    int step = slice * params.tiles_between_slices + *k_tile * params.tiles_between_steps;
    const int m = blockIdx.x & (params.cluster.m - 1), n = blockIdx.y;
    const uint16_t same_a = params.first_row << m;
    const uint16_t same_b = ((1 << params.cluster.m) - 1) << n * params.cluster.m;
#pragma unroll 1
    for (; steps > 0; --steps, ++state, step += params.tiles_between_steps) {
      pipeline.producer_acquire(state);
      // The whole warp runs the loop, which keeps its values in uniform registers.
      __syncwarp();
      if (!cute::elect_one_sync()) continue;
      uint64_t* const barrier = pipeline.producer_get_barrier(state);
      params.a.load(storage.smem_A.data(), state.index(), barrier, n, same_a, cute::get<0>(tile),
                    step, matrix);
      params.b.load(storage.smem_B.data(), state.index(), barrier, m, same_b, cute::get<1>(tile),
                    step, matrix);
    }
  }

  // CUTLASS's math takes the parameters of its own loads, but reads none of them.
  template <class Accumulators>
  __device__ __forceinline__ void mma(MainloopPipeline pipeline, PipelineState state,
                                      Accumulators& sums, int steps, int thread,
                                      TensorStorage& storage, const Params& params) {
    Math::mma(pipeline, state, sums, steps, thread, storage,
              reinterpret_cast<const typename Math::Params&>(params));
  }
};

}  // namespace cutlass_ops::sm90
