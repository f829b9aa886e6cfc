// An epilogue that can also apply a bias and an activation or, if kBackward, its derivative. It
// must end within the next tile's main loop, so each activation has straight code of its own.
#pragma once

#include "kernels/activation.cuh"
#include "kernels/sm90/epilogue.cuh"

namespace cutlass_ops::sm90 {

template <class T, int kTileM, int kTileN, int kWarps, int kRing, bool kBackward>
class FusingEpilogue : public Epilogue<T, kTileM, kTileN, kWarps, kRing> {
  using Base = Epilogue<T, kTileM, kTileN, kWarps, kRing>;
  using Sums = typename Patch<T>::Sums;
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
    const auto store_with = [&](auto activation) {
      store_fused<decltype(activation)::value>(tile, sums, thread, storage);
    };
    const Activation activation = params_.fusion.activation;
    if (!params_.fused) {
      this->store_tile(tile, sums, thread, storage);
    } else if (activation == Activation::none) {
      store_with(cute::C<Activation::none>{});
    } else if (activation == Activation::relu) {
      store_with(cute::C<Activation::relu>{});
    } else if (activation == Activation::gelu) {
      store_with(cute::C<Activation::gelu>{});
    } else if (activation == Activation::gelu_tanh) {
      store_with(cute::C<Activation::gelu_tanh>{});
    } else {
      store_with(cute::C<Activation::silu>{});
    }
    return cute::make_tuple(state, store_state);
  }

 private:
  template <Activation kActivation, class Coord, class Accumulators>
  __device__ __forceinline__ void store_fused(Coord tile, const Accumulators& sums, int thread,
                                              TensorStorage& storage) const {
    const int warp = __shfl_sync(~0u, thread / 32, 0);
    const auto patch_at = [&](int index) {
      return this->template patch_of<T>(tile, index, warp, thread, storage);
    };
    const auto sums_at = [&](int index, int group) {
      Sums own;
#pragma unroll
      for (int i = 0; i < 8; ++i) own.values[i] = sums.data()[(index * kGroups + group) * 8 + i];
      return own;
    };
    cute::tma_store_wait<0>();
    __syncwarp();
    if constexpr (kBackward && kActivation != Activation::none) {
      store_backward<kActivation>(patch_at, sums_at);
    } else {
      store_forward<kActivation>(patch_at, sums_at, storage.patches[warp]);
    }
  }

  template <Activation kActivation, class PatchAt, class SumsAt>
  __device__ __forceinline__ void store_forward(PatchAt patch_at, SumsAt sums_at,
                                                char (*ring)[kPatchBytes]) const {
    uint32_t bias[kAcross][2 * kGroups];
    const auto fetch_bias = [&](int index) {
      const Patch<T> patch = patch_at(index);
      const int first = patch.lane % 4 * 2, count = params_.c.data ? patch.cols : 0;
      const T* const own = static_cast<const T*>(params_.c.data) + patch.col + first;
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        bias[index][i] = i * 8 < count ? *reinterpret_cast<const uint32_t*>(own + i * 8) : 0;
      }
    };
    const bool keeps_inputs = kActivation != Activation::none && params_.fusion.inputs;

    // A patch leaves only after the next one's math, so that its fence has nothing to wait for.
    Patch<T> staged{};
    const CUtensorMap* staged_map = nullptr;
    const auto send_staged = [&] {
      this->send_by_tma(staged, *staged_map);
      cute::tma_store_arrive();
    };

    fetch_bias(0);
#pragma unroll
    for (int index = 0; index < kPatches; ++index) {
      if (index + 1 < kAcross) fetch_bias(index + 1);
      Sums values[kGroups];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        values[group] = sums_at(index, group);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float2 pair = Patch<T>::unpack(bias[index % kAcross][2 * group + i / 4]);
          values[group].values[i] += i % 2 ? pair.y : pair.x;
        }
      }
      const auto stage = [&](int turn, const CUtensorMap& map) {
        if (staged_map) send_staged();
        cute::tma_store_wait<kRing - 1>();
        __syncwarp();
        staged = patch_at(index);
        staged.staging = ring[turn % kRing];
        staged_map = &map;
#pragma unroll
        for (int group = 0; group < kGroups; ++group) staged.write_group(group, values[group]);
      };
      if (keeps_inputs) stage(2 * index, params_.inputs_map);
      if constexpr (kActivation != Activation::none) {
#pragma unroll
        for (int i = 0; i < 8 * kGroups; ++i) {
          values[i / 8].values[i % 8] = activate<kActivation>(values[i / 8].values[i % 8]);
        }
      }
      stage(keeps_inputs ? 2 * index + 1 : index, params_.d_map);
    }
    send_staged();
  }

  // The activation's inputs arrive in the ring, and each patch of results replaces them.
  template <Activation kActivation, class PatchAt, class SumsAt>
  __device__ __forceinline__ void store_backward(PatchAt patch_at, SumsAt sums_at) const {
    const auto fetch_inputs = [&](int index) {
      if (index < kPatches) patch_at(index).fetch_async(params_.c);
      close_copy_group();
    };
#pragma unroll
    for (int index = 0; index < kRing - 1; ++index) fetch_inputs(index);
#pragma unroll
    for (int index = 0; index < kPatches; ++index) {
      const Patch<T> patch = patch_at(index);
      wait_for_copies<kRing - 2>();
      __syncwarp();
      Sums values[kGroups];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const Sums inputs = patch.read_group(group);
        values[group] = sums_at(index, group);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          values[group].values[i] =
              backpropagate<kActivation>(values[group].values[i], inputs.values[i]);
        }
      }
#pragma unroll
      for (int group = 0; group < kGroups; ++group) patch.write_group(group, values[group]);
      this->send_by_tma(patch, params_.d_map);
      cute::tma_store_arrive();
      if (index + kRing - 1 < kPatches) {
        cute::tma_store_wait<1>();
        __syncwarp();
      }
      fetch_inputs(index + kRing - 1);
    }
  }

  const Params& params_;
};

}  // namespace cutlass_ops::sm90
