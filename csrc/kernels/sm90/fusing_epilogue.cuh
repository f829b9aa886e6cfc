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
  static_assert(kRing >= 3 && kTileN % Patch<T>::kCols == 0);

 public:
  using TensorStorage = typename Base::TensorStorage;
  using LoadPipelineState = typename Base::LoadPipelineState;

  struct Params : Base::Params {
    CUtensorMap inputs_map;
    Fusion fusion;
    bool fused;
  };
  using Arguments = Params;

  static cudaError_t make_params(const Launch& launch, Params& params) {
    params.fusion = launch.fusion;
    if (auto error = Base::make_params(launch, params)) return error;
    // A plain bias is also cheaper from registers than as a c.
    const auto& [d, c, alpha, beta] = launch.out;
    params.fused = launch.fusion.activation != Activation::none ||
                   (params.c_aligned && params.d_by_tma && size_of(d.dtype) == 2 &&
                    c.row_stride == 0 && c.batch_stride == 0 && alpha == 1 && beta == 1);
    if (!launch.fusion.inputs) return cudaSuccess;
    View inputs = d;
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
    if (!params_.fused) {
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

    const auto fetch_inputs = [&](int index) {
      if (index < kPatches) patch_at(index).fetch_async(params_.c);
      close_copy_group();
    };
    if (backward) {
#pragma unroll 1
      for (int index = 0; index < kRing - 1; ++index) fetch_inputs(index);
    }
    // Rounding all at once frees half the registers for the activation.
    Words rounded[kPatches][kGroups];
    round_with_bias(sums, cute::get<1>(tile) * kTileN + thread % 4 * 2, rounded);

    // Rolled, so that the code of each activation is compiled once.
    const bool keeps_inputs = params_.fusion.inputs;
#pragma unroll 1
    for (int index = 0; index < kPatches; ++index) {
      Words words[kGroups];
      take<0, kPatches>(index, rounded, words);
      Patch<T> patch = patch_at(index), inputs = patch;
      if (keeps_inputs) {
        inputs.staging = storage.patches[warp][2 * index % kRing];
        patch.staging = storage.patches[warp][(2 * index + 1) % kRing];
      }
      backward ? wait_for_copies<kRing - 2>() : cute::tma_store_wait<kRing - 2>();
      __syncwarp();
      if (keeps_inputs) {
        inputs.write_all(words);
        this->send_by_tma(inputs, params_.inputs_map);
        cute::tma_store_arrive();
      }
      apply(patch, words);
      this->send_by_tma(patch, params_.d_map);
      cute::tma_store_arrive();
      if (backward) {
        cute::tma_store_wait<1>();
        __syncwarp();
        fetch_inputs(index + kRing - 1);
      }
    }
  }

  template <class Accumulators>
  __device__ __forceinline__ void round_with_bias(const Accumulators& sums, int col,
                                                  Words (&rounded)[kPatches][kGroups]) const {
    const T* const bias = params_.fusion.backward ? nullptr : static_cast<const T*>(params_.c.data);
    uint32_t pairs[kTileN / 8];
#pragma unroll
    for (int i = 0; i < kTileN / 8; ++i) {
      pairs[i] = bias && col + i * 8 < params_.n
                     ? *reinterpret_cast<const uint32_t*>(bias + col + i * 8)
                     : 0;
    }
#pragma unroll
    for (int i = 0; i < kPatches * kGroups * 4; ++i) {
      const float2 added = Patch<T>::unpack(pairs[i / 2 % (kTileN / 8)]);
      rounded[i / 4 / kGroups][i / 4 % kGroups].values[i % 4] =
          Patch<T>::pack({sums.data()[2 * i] + added.x, sums.data()[2 * i + 1] + added.y});
    }
  }

  // Registers take only constant indices. The moves are volatile to stay behind their branches.
  template <int kFirst, int kEnd>
  __device__ __forceinline__ static void take(int index, const Words (&rounded)[kPatches][kGroups],
                                              Words (&words)[kGroups]) {
    if constexpr (kEnd - kFirst > 1) {
      constexpr int kMiddle = (kFirst + kEnd) / 2;
      index < kMiddle ? take<kFirst, kMiddle>(index, rounded, words)
                      : take<kMiddle, kEnd>(index, rounded, words);
    } else {
#pragma unroll
      for (int i = 0; i < kGroups * 4; ++i) {
        asm volatile("mov.b32 %0, %1;"
                     : "=r"(words[i / 4].values[i % 4])
                     : "r"(rounded[kFirst][i / 4].values[i % 4]));
      }
    }
  }

  __device__ __forceinline__ void apply(const Patch<T>& patch,
                                        const Words (&words)[kGroups]) const {
    switch (params_.fusion.activation) {
      case Activation::none:
        return patch.write_all(words);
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
