// An epilogue that can also apply a bias and an activation or, going backward, its derivative. It
// must end within the next tile's main loop, so each activation has straight code of its own.
#pragma once

#include "kernels/common/activation.cuh"
#include "kernels/sm90/epilogue.cuh"

namespace cutlass_ops::sm90 {

template <class Row>
class FusingEpilogue : public Epilogue<Row> {
  using Base = Epilogue<Row>;
  using T = typename Row::Element;
  static constexpr int kTileM = Row::kTileM, kTileN = Row::kTileN, kRing = Row::kRing;
  static constexpr bool kBackward = Row::kLayoutB == Layout::row;
  using Sums = typename Subtile<T>::Sums;
  static constexpr int kGroups = Subtile<T>::kCols / 16, kAcross = kTileN / Subtile<T>::kCols;
  static constexpr int kSubtiles = kTileM / Base::kStripRows * kAcross;
  static_assert(kRing >= 3 && kTileN % Subtile<T>::kCols == 0 && kSubtiles <= 2 * kAcross);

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
                   (params.access.c_aligned && params.d_by_tma && size_of(d.dtype) == 2 &&
                    c.row_stride == 0 && c.batch_stride == 0 && alpha == 1 && beta == 1);
    if (!launch.fusion.inputs) return cudaSuccess;
    View inputs = d;
    inputs.data = launch.fusion.inputs;
    return encode_tensor_map(params.inputs_map, inputs, 1, launch.m, launch.n,
                             {kSubtileRows, kSubtileRowBytes});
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
  // The sums of one strip of rows, which a pass of the loop over strips may overwrite.
  using Strip = Sums[kAcross][kGroups];
  using Bias = uint32_t[2 * kGroups];  // a lane's pairs of columns in one subtile

  // A subtile leaves only after some of the next one's math, so that its fence has nothing to wait
  // for.
  struct Staged {
    Subtile<T> subtile{};
    const CUtensorMap* map = nullptr;

    __device__ __forceinline__ void send() const {
      if (map) Base::send_by_tma(subtile, *map);
      cute::tma_store_arrive();
    }
  };

  template <Activation kActivation, class Coord, class Accumulators>
  __device__ __forceinline__ void store_fused(Coord tile, const Accumulators& sums, int thread,
                                              TensorStorage& storage) const {
    constexpr bool kDerivative = kBackward && kActivation != Activation::none;
    const int warp = __shfl_sync(~0u, thread / 32, 0);
    const auto subtile_at = [&](int index) {
      return this->template subtile_of<T>(tile, index, warp, thread, storage);
    };
    Strip strip;
    const auto take_strip = [&](int index) {
#pragma unroll
      for (int i = 0; i < kTileN / 2; ++i) {
        strip[i / 8 / kGroups][i / 8 % kGroups].values[i % 8] = sums.data()[index * kTileN / 2 + i];
      }
    };

    Bias bias;
    if constexpr (!kDerivative) fetch_bias(subtile_at(0), bias);
    cute::tma_store_wait<0>();
    __syncwarp();
    if constexpr (kDerivative) {
#pragma unroll
      for (int index = 0; index < kRing - 1; ++index) fetch_inputs(subtile_at, index);
    }
    Staged staged;
    take_strip(0);
    // Rolled, so that the code stays in the instruction cache.
#pragma unroll 1
    for (int first = 0;; first += kAcross) {
      if constexpr (kDerivative) {
        store_backward<kActivation>(subtile_at, first, strip, staged);
      } else {
        store_forward<kActivation>(subtile_at, first, strip, bias, staged, storage.subtiles[warp]);
      }
      if (first + kAcross == kSubtiles) break;
      take_strip(kSubtiles / kAcross - 1);
    }
    staged.send();
  }

  __device__ __forceinline__ void fetch_bias(const Subtile<T>& subtile, Bias& bias) const {
    const int count = params_.c.data ? subtile.cols : 0;
    const T* const own = static_cast<const T*>(params_.c.data) + subtile.col + subtile.lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      bias[i] = i * 8 < count ? *reinterpret_cast<const uint32_t*>(own + i * 8) : 0;
    }
  }

  template <Activation kActivation, class SubtileAt>
  __device__ __forceinline__ void store_forward(SubtileAt subtile_at, int first, Strip& strip,
                                                Bias& bias, Staged& staged,
                                                char (*ring)[kSubtileBytes]) const {
    const bool keeps_inputs = kActivation != Activation::none && params_.fusion.inputs;

#pragma unroll
    for (int across = 0; across < kAcross; ++across) {
      auto& values = strip[across];
#pragma unroll
      for (int i = 0; i < 8 * kGroups; ++i) {
        const float2 pair = Subtile<T>::unpack(bias[i / 4]);
        values[i / 8].values[i % 8] += i % 2 ? pair.y : pair.x;
      }
      fetch_bias(subtile_at((across + 1) % kAcross), bias);
      const uint32_t index = first + across;
      const auto stage = [&](uint32_t turn, const CUtensorMap& map) {
        staged.send();
        cute::tma_store_wait<kRing - 1>();
        __syncwarp();
        staged = {subtile_at(across), &map};
        staged.subtile.row += first / kAcross * Base::kStripRows;
        staged.subtile.staging = ring[turn % kRing];
#pragma unroll
        for (int group = 0; group < kGroups; ++group)
          staged.subtile.write_group(group, values[group]);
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
  }

  template <class SubtileAt>
  __device__ __forceinline__ void fetch_inputs(SubtileAt subtile_at, int index) const {
    if (index < kSubtiles) subtile_at(index).fetch_async(params_.c);
    detail::close_copy_group();
  }

  // The activation's inputs arrive in the ring, and each subtile of results replaces them.
  template <Activation kActivation, class SubtileAt>
  __device__ __forceinline__ void store_backward(SubtileAt subtile_at, int first, Strip& strip,
                                                 Staged& staged) const {
#pragma unroll
    for (int across = 0; across < kAcross; ++across) {
      auto& values = strip[across];
      const Subtile<T> subtile = subtile_at(first + across);
      detail::wait_for_copies<kRing - 2>();
      __syncwarp();
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const Sums inputs = subtile.read_group(group);
        if (group == 1) staged.send();
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          values[group].values[i] =
              backpropagate<kActivation>(values[group].values[i], inputs.values[i]);
        }
      }
      cute::tma_store_wait<0>();
      __syncwarp();
      fetch_inputs(subtile_at, first + across + kRing - 1);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) subtile.write_group(group, values[group]);
      staged = {subtile, &params_.d_map};
    }
  }

  const Params& params_;
};

}  // namespace cutlass_ops::sm90
