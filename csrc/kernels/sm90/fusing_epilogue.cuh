// An epilogue that can also apply an activation, or its derivative. Sums are rounded first, as they
// would be between two kernels, so the result is the same with and without fusion.
#pragma once

#include "kernels/activation.cuh"
#include "kernels/sm90/epilogue.cuh"

namespace cutlass_ops::sm90 {

template <class T, int kTileM, int kTileN, int kWarps, int kRing>
class FusingEpilogue : public Epilogue<T, kTileM, kTileN, kWarps, kRing> {
  using Base = Epilogue<T, kTileM, kTileN, kWarps, kRing>;
  using Words = typename Patch<T>::Words;
  static constexpr int kGroups = Patch<T>::kCols / 16, kAcross = kTileN / Patch<T>::kCols;
  static constexpr int kPatches = kTileM / Base::kStripRows * kAcross;
  static_assert(kRing == 4 && kPatches % 2 == 0 && kPatches <= kRing && kAcross == 2);

 public:
  using TensorStorage = typename Base::TensorStorage;
  using LoadPipelineState = typename Base::LoadPipelineState;

  struct Params : Base::Params {
    CUtensorMap inputs_map;
    Fusion fusion;
  };
  using Arguments = Params;

  static cudaError_t make_params(const Launch& launch, Params& params) {
    params.fusion = launch.fusion;
    if (auto error = Base::make_params(launch, params)) return error;
    if (!launch.fusion.inputs) return cudaSuccess;
    View inputs = launch.out.d;
    inputs.data = launch.fusion.inputs;
    return encode_tensor_map(params.inputs_map, inputs, 1, launch.m, launch.n, kPatchRows);
  }

  __device__ FusingEpilogue(const Params& params, TensorStorage& storage)
      : Base(params, storage), params_(params) {}

  template <class ProblemShape, class TileShape, class Coord, class Accumulators, class TiledMma,
            class StoreState>
  __device__ __forceinline__ auto store(typename Base::LoadPipeline pipeline,
                                        LoadPipelineState state, typename Base::StorePipeline,
                                        StoreState store_state, ProblemShape, TileShape, Coord tile,
                                        const Accumulators& sums, TiledMma, int thread,
                                        TensorStorage& storage, int = -1) {
    this->release_prefetcher(pipeline, state);
    if (params_.fusion.activation == Activation::none) {
      this->store_tile(tile, sums, thread, storage);
    } else {
      store_fused(tile, sums, thread, storage);
    }
    return cute::make_tuple(state, store_state);
  }

 private:
  template <class Coord, class Accumulators>
  __device__ __forceinline__ void store_fused(Coord tile, const Accumulators& sums, int thread,
                                              TensorStorage& storage) const {
    const int warp = __shfl_sync(~0u, thread / 32, 0);
    const auto patch_at = [&](int index) {
      return this->template patch_of<T>(tile, index, warp, thread, storage);
    };
    const bool backward = params_.fusion.backward;
    cute::tma_store_wait<0>();
    __syncwarp();

    uint32_t bias[kTileN / 8] = {};
    if (backward) {
#pragma unroll
      for (int index = 0; index < kPatches; ++index) patch_at(index).fetch_async(params_.c);
      close_copy_group();
    } else if (params_.c.data) {
#pragma unroll
      for (int i = 0; i < kTileN / 8; ++i) {
        const int col =
            min(int(cute::get<1>(tile)) * kTileN + i * 8 + thread % 4 * 2, params_.n - 2);
        bias[i] = static_cast<const uint32_t*>(params_.c.data)[col / 2];
      }
    }

    // Rolled, so that the code of each activation is compiled once.
#pragma unroll 1
    for (int index = 0; index < kPatches; ++index) {
      Words words[kGroups];
      cute::for_each(cute::make_int_sequence<kPatches>{}, [&](auto own) {
        if (own == index) round_with_bias<own>(sums, bias, words);
      });
      Patch<T> patch = patch_at(index), inputs = patch;
      if (backward) {
        wait_for_copies<0>();
      } else {
        patch.staging = storage.patches[warp][index % 2];
        inputs.staging = storage.patches[warp][2 + index % 2];
        cute::tma_store_wait<1>();
      }
      __syncwarp();
      if (params_.fusion.inputs) {
#pragma unroll
        for (int group = 0; group < kGroups; ++group) inputs.write_words(group, words[group]);
      }
      apply(patch, words);
      this->send_by_tma(patch);
      if (params_.fusion.inputs && patch.lane == 0) {
        cute::SM90_TMA_STORE_3D::copy(&params_.inputs_map, inputs.staging, patch.col, patch.row, 0);
      }
      cute::tma_store_arrive();
    }
  }

  template <int kIndex, class Accumulators>
  __device__ __forceinline__ static void round_with_bias(const Accumulators& sums,
                                                         const uint32_t (&bias)[kTileN / 8],
                                                         Words (&words)[kGroups]) {
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) {
      const float2 added = Patch<T>::unpack(bias[kIndex % kAcross * 2 * kGroups + i / 2]);
      const float* pair = sums.data() + kIndex * 8 * kGroups + 2 * i;
      words[i / 4].values[i % 4] = Patch<T>::pack({pair[0] + added.x, pair[1] + added.y});
    }
  }

  __device__ __forceinline__ void apply(const Patch<T>& patch,
                                        const Words (&words)[kGroups]) const {
    switch (params_.fusion.activation) {
      case Activation::relu:
        return apply<Activation::relu>(patch, words);
      case Activation::gelu:
        return apply<Activation::gelu>(patch, words);
      case Activation::gelu_tanh:
        return apply<Activation::gelu_tanh>(patch, words);
      default:
        return apply<Activation::silu>(patch, words);
    }
  }

  template <Activation kActivation>
  __device__ __forceinline__ void apply(const Patch<T>& patch,
                                        const Words (&words)[kGroups]) const {
    const auto transform = [&](auto function) {
      typename Patch<T>::Sums results[kGroups];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 pair = Patch<T>::unpack(words[group].values[i]);
          results[group].values[2 * i] = pair.x;
          results[group].values[2 * i + 1] = pair.y;
        }
        function(group, results[group].values);
      }
#pragma unroll
      for (int group = 0; group < kGroups; ++group) patch.write_group(group, results[group]);
    };
    if (params_.fusion.backward) {
      transform([&](int group, float (&values)[8]) {
        const auto inputs = patch.read_group(group);
#pragma unroll
        for (int i = 0; i < 8; ++i)
          values[i] = backpropagate<kActivation>(values[i], inputs.values[i]);
      });
    } else {
      transform([](int, float (&values)[8]) {
#pragma unroll
        for (float& value : values) value = activate<kActivation>(value);
      });
    }
  }

  const Params& params_;
};

}  // namespace cutlass_ops::sm90
