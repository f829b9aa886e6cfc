// The store driver of every wgmma kernel: it brings a functor its input, and stores what that
// gives. The result's type, strides and alignment and the form of c are run-time values, so one
// instantiation serves them all. Each warp works alone, through a ring of subtiles.
#pragma once

#include "cute/algorithm/tuple_algorithms.hpp"
#include "cute/arch/copy_sm90_tma.hpp"
#include "kernels/common/subtile.cuh"
#include "kernels/sm90/epilogues/activation.cuh"
#include "kernels/sm90/row_major.cuh"
#include "kernels/sm90/work_queue.cuh"

namespace cutlass_ops::sm90 {

template <class Row>
class Store {
  using T = typename Row::Element;
  using Policy = cute::TMA::CacheHintSm90;
  static constexpr int kTileM = Row::kTileM, kTileN = Row::kTileN, kRing = Row::kRing;
  static constexpr int kWarps = Row::kPingpong ? 4 : 8;
  // A warp has up to kWidth columns of every strip of rows.
  static constexpr int kWidth = Row::kWidth, kWarpsDown = kWarps * kWidth / kTileN;
  static constexpr int kLeastWidth = Row::kLeastN * kWidth / kTileN;
  static constexpr int kStripRows = kWarpsDown * kSubtileRows, kStrips = kTileM / kStripRows;
  // Of a result that is stored by columns. Every width is a multiple of it.
  static constexpr int kBoxCols = 8;
  static constexpr uint32_t kTransposed = 4;  // a named barrier for each warp group

 public:
  static constexpr bool kFuses = Row::kFusedOp != Epilogue::Op::linear;

  // All blocks store at once, which L2 takes a while to absorb. With no other warp group to hide
  // that, the subtiles for which the ring has no room wait in registers, where those suffice.
  struct Leftover {
    static constexpr int kSubtiles = !Row::kPingpong && sizeof(T) == 2 && kWidth == 256 ? 2 : 0;
    uint4 groups[std::max(1, kSubtiles)][4];
    HeldTile tile;
    bool packed = false;

    __device__ bool waits() const { return kSubtiles > 0 && packed; }
  };

  struct Storage {
    alignas(1024) char subtiles[kRing][kWarps][kSubtileBytes];
  };

  struct Params {
    CUtensorMap maps[1 + (Row::kFusedOp == Epilogue::Op::activate)];  // of d, and of a kept output
    Policy d_policy;
    View d, c;
    float alpha, beta;
    int m, n, tile_n;
    SubtileAccess access;
    Activation activation;
    bool d_by_tma, d_transposed, c_prefetched, fused, keeps;
  };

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
    params.access = access_of(launch.out);
    params.activation = launch.epilogue.activation;
    // Whole vectors only, as CUTLASS too asks of a TMA store.
    params.d_by_tma = params.access.d_aligned && launch.n * size_of(d.dtype) % kVectorBytes == 0;
    params.d_transposed = !params.d_by_tma && params.access.d_by_columns &&
                          launch.m * size_of(d.dtype) % kVectorBytes == 0 &&
                          (!c.data || c.col_stride == 0);
    params.c_prefetched = c.data && c.col_stride == 1 && c.row_stride != 0;
    // A plain bias is also cheaper from registers than as a c.
    params.fused = launch.epilogue.op != Epilogue::Op::linear ||
                   (params.access.c_aligned && params.d_by_tma && size_of(d.dtype) == sizeof(T) &&
                    c.row_stride == 0 && c.batch_stride == 0 && alpha == 1 && beta == 1 &&
 launch.tile.n == kTileN);
    params.keeps = launch.epilogue.keeps_inputs;
    const Layout layout = params.d_transposed ? Layout::col : Layout::row;
    auto stored = row_major(d, layout, launch.batch * launch.slices, launch.m, launch.n);
    const detail::Box box{params.d_transposed ? kBoxCols : kSubtileRows, kSubtileRowBytes};
    for (int output = 0; output < params.d_by_tma + params.d_transposed + params.keeps; ++output) {
      if (auto error = detail::encode_tensor_map(params.maps[output], stored, box)) return error;
      stored.data = launch.kept_inputs;
    }
    return cudaSuccess;
  }

  __device__ static void prefetch_descriptors(const Params& params) {
    if (params.d_by_tma || params.d_transposed) cute::prefetch_tma_descriptor(params.maps);
  }

  // Runs on one warp: brings a tile of c into L2 while its product is computed.
  __device__ static void prefetch_c(const Params& p, const WorkTile& work) {
    const int size = holds_wide<T>(p.c) ? sizeof(float) : sizeof(T);
    const int rows = min(kTileM, p.m - work.m0), bytes = min(p.tile_n, p.n - work.n0) * size;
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
      : p_(params),
        storage_(storage),
        work_(work),
        thread_(thread),
        warp_(__shfl_sync(~0u, thread / 32, 0)) {}

  template <bool kFused>
  __device__ __forceinline__ void run(const float* sums, Leftover& leftover) const {
    if constexpr (kFused) {
      with_functor<Row::kFusedOp>(p_.activation, [&](auto functor) { store_fused(functor, sums); });
    } else {
      holds_wide<T>(p_.d) ? store_linear<float>(sums, leftover) : store_linear<T>(sums, leftover);
    }
  }

  __device__ __forceinline__ void finish(Leftover& leftover) const {
    leftover.packed = false;
    wait_for_stores<0>();
#pragma unroll
    for (int index = 0; index < Leftover::kSubtiles; ++index) {
      const auto subtile = subtile_at<T>(kRing + index);
#pragma unroll
      for (int group = 0; group < 4; ++group) subtile.write_packed(group, leftover.groups[index][group]);
      send_by_tma(subtile, p_.maps[0], p_.d_policy);
    }
    cute::tma_store_arrive();
  }

 private:
  using Sums = typename Subtile<T>::Sums;

  // The largest tiles leave no registers for unrolling, or for addresses hoisted out of loops.
  static constexpr bool kTight = kTileM * kTileN / (32 * kWarps) > 128;
  static constexpr int kUnroll = kTight ? 1 : 4;

  template <class Out>
  static constexpr int kAcrossOf = ceil_div(kWidth, Subtile<Out>::kCols);

  __device__ int width() const { return kLeastWidth == kWidth ? kWidth : unsigned(p_.tile_n) / (kTileN / kWidth); }
  __device__ bool is_at_least(int columns) const { return kLeastWidth >= columns || (kWidth >= columns && width() >= columns); }

  template <class Out>
  __device__ __forceinline__ Subtile<Out> subtile_at(uint32_t index) const {
    return subtile_at<Out>(index, width());
  }

  template <class Out>
  __device__ __forceinline__ Subtile<Out> subtile_at(uint32_t index, int width) const {
    constexpr int kCols = Subtile<Out>::kCols, kAcross = kAcrossOf<Out>;
    const int left = index % kAcross * kCols;
    const int down = kWidth < kTileN ? warp_ % kWarpsDown : warp_;
    const int side = kWidth < kTileN ? warp_ / kWarpsDown * width : 0;
    const int row = work_.m0 + index / kAcross * kStripRows + down * kSubtileRows;
    const int col = work_.n0 + side + left;
    return {storage_.subtiles[index % kRing][warp_],
            work_.out_matrix,
            row,
            col,
            min(int{kSubtileRows}, p_.m - row),
            min(min(kCols, width - left), p_.n - col),
            kTight ? fresh_lane() : thread_ % 32};
  }

  template <class Out>
  __device__ __forceinline__ void store_linear(const float* sums, Leftover& leftover) const {
    wait_for_stores<0>();
    if (p_.d_by_tma && !p_.c.data && p_.alpha == 1) {
      store_plain<Out>(sums, leftover);
    } else if (p_.d_transposed) {
      store_transposed<Out>(sums);
    } else {
      store_any<Out>(sums);
    }
  }

  // Calls visit(strip, left, subtile) for those inside the tile, each with the ring's next memory.
  template <class Out, class Visit>
  __device__ __forceinline__ void for_each_subtile(Visit visit) const {
    constexpr int kAcross = kAcrossOf<Out>;
    int turn = 0;
    cute::for_each(cute::make_int_sequence<kStrips * kAcross>{}, [&](auto index) {
      constexpr int kLeft = index % kAcross * Subtile<Out>::kCols;
      if (!is_at_least(kLeft + 1)) return;
      auto subtile = subtile_at<Out>(index);
      subtile.staging = storage_.subtiles[turn][warp_];
      turn = turn + 1 == kRing ? 0 : turn + 1;
      visit(cute::Int<index / kAcross>{}, cute::Int<kLeft>{}, subtile);
      cute::tma_store_arrive();
    });
  }

  // The usual case, in straight code. TMA leaves out what is past the result.
  template <class Out>
  __device__ __forceinline__ void store_plain(const float* sums, Leftover& leftover) const {
    constexpr int kCols = Subtile<Out>::kCols;
    for_each_subtile<Out>([&](auto strip, auto left, const Subtile<Out>& subtile) {
      if constexpr (Leftover::kSubtiles > 0 && sizeof(Out) == 2 && left / kCols >= kRing) {
        if (is_at_least(kWidth)) {
#pragma unroll
          for (int group = 0; group < 4; ++group) {
            leftover.groups[left / kCols - kRing][group] = subtile.packed(sums + left / 2 + 8 * group);
          }
          leftover.packed = true;
          return;
        }
      }
      if (strip > 0 || left / kCols >= kRing) wait_for_stores<kRing - 1>();
      stage<strip, left>(Functor{}, subtile, sums);
      if (is_at_least(left + kCols)) return send_by_tma(subtile, p_.maps[0], p_.d_policy);
      __syncwarp();
      subtile.store_vectors(p_.d);
    });
  }

  // To aligned columns, as a swapped product needs, from a c that has one value for each row. The
  // four subtiles of a warp group trade places, so that each holds whole cache lines.
  template <class Out>
  __device__ __forceinline__ void store_transposed(const float* sums) const {
    constexpr int kCols = Subtile<Out>::kCols;
    const int down = warp_ % 4 * kSubtileRows;
    const auto meet = [&] { cutlass::arch::NamedBarrier::sync(128, kTransposed + warp_ / 4); };
    float c[kStrips][2] = {};
    if (p_.c.data) {
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        const auto own = subtile_at<Out>(i / 2 * kAcrossOf<Out>);
        const int row = min(own.row + own.lane / 4 + i % 2 * 8, p_.m - 1);
        c[i / 2][i % 2] = load_wide<T, 1>(p_.c, offset_of(p_.c, own.matrix, row, 0)).values[0];
      }
    }
    meet();
    for_each_subtile<Out>([&](auto strip, auto left, Subtile<Out> subtile) {
      const float* const first = sums + (strip * kWidth + left) / 2;
#pragma unroll
      for (int group = 0; group < std::min(kCols + 0, kWidth - left) / 16; ++group) {
        Sums values;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          values.values[i] = ScaleAndAdd{{}, p_.alpha, p_.beta}.combine(first[group * 8 + i], c[strip][i / 2 % 2]);
        }
        subtile.write_transposed(down, group, values);
      }
      cute::tma_store_fence();
      cute::tma_store_wait<kRing - 2>();
      meet();
#pragma unroll
      for (int box = 0; box < kSubtileRows; box += kBoxCols) {
        const int col = down % kCols + box;
        if (subtile.lane == 0 && col < subtile.cols) {
          store_box(p_.maps[0], p_.d_policy, subtile.staging + box * kSubtileRowBytes,
                    subtile.row - down % kCols, subtile.col + col, subtile.matrix);
        }
      }
    });
  }

  // To any result, from any c.
  template <class Out>
  __device__ __forceinline__ void store_any(const float* sums) const {
    constexpr int kSubtiles = kStrips * kAcrossOf<Out>;
    const bool has_c = p_.c.data;
    // Rolled, so that the address arithmetic is compiled once. Negative turns only fetch c.
#pragma unroll 1
    for (int index = has_c ? 1 - kRing : 0; index < kSubtiles; ++index) {
      if (index >= 0) {
        const auto subtile = subtile_at<Out>(index);
        if (has_c) wait_for_input();
        if (!subtile.empty()) {
          stage_at<0, kSubtiles>(index, subtile, sums, has_c);
          send(subtile);
        }
        cute::tma_store_arrive();
        has_c ? cute::tma_store_wait<1>() : cute::tma_store_wait<kRing - 1>();
        __syncwarp();
      }
      if (has_c) {
        if (index + kRing - 1 < kSubtiles) fetch_c(subtile_at<Out>(index + kRing - 1));
        detail::close_copy_group();
      }
    }
  }

  // Registers take only constant indices, so `index` is found by bisection.
  template <int kFirst, int kEnd, class Out>
  __device__ __forceinline__ void stage_at(int index, const Subtile<Out>& subtile,
                                           const float* sums, bool has_c) const {
    if constexpr (kEnd - kFirst > 1) {
      constexpr int kMiddle = (kFirst + kEnd) / 2;
      index < kMiddle ? stage_at<kFirst, kMiddle>(index, subtile, sums, has_c)
                      : stage_at<kMiddle, kEnd>(index, subtile, sums, has_c);
    } else {
      constexpr int kStrip = kFirst / kAcrossOf<Out>;
      constexpr int kLeft = kFirst % kAcrossOf<Out> * Subtile<Out>::kCols;
      has_c ? stage<kStrip, kLeft>(ScaleAndAdd{{}, p_.alpha, p_.beta}, subtile, sums)
            : stage<kStrip, kLeft>(Scale{{}, p_.alpha}, subtile, sums);
    }
  }

  // The functor's input is in the subtile, and its results replace it.
  template <int kStrip, int kLeft, class F, class Out>
  __device__ __forceinline__ static void stage(const F& functor, const Subtile<Out>& subtile,
                                               const float* sums) {
    constexpr int kGroups = std::min(Subtile<Out>::kCols + 0, kWidth - kLeft) / 16;
    const float* first = sums + (kStrip * kWidth + kLeft) / 2;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      Sums values = F::kInput == Input::per_element ? subtile.read_group(group) : Sums{};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values.values[i] = functor.finish(functor.combine(first[group * 8 + i], values.values[i]));
      }
      subtile.write_group(group, values);
    }
  }

  // To aligned rows of T, from aligned rows of T, for a functor with much math. A subtile leaves
  // only after some of the next one's math, so that its fence has nothing to wait for.
  template <class F>
  __device__ __forceinline__ void store_fused(const F& functor, const float* sums) const {
    constexpr int kGroups = Subtile<T>::kCols / 16, kAcross = kAcrossOf<T>;
    constexpr int kSubtiles = kStrips * kAcross;
    constexpr bool kPerElement = F::kInput == Input::per_element;
    static_assert(kRing >= 3 && kTileN % Subtile<T>::kCols == 0 && kSubtiles <= 2 * kAcross);
    static_assert(!(kPerElement && F::kKeepsCombined), "the ring has no room for both");
    const bool keeps = F::kKeepsCombined && p_.keeps;

    Sums strip[kAcross][kGroups];
    const auto take_strip = [&](int index) {
#pragma unroll
      for (int i = 0; i < kTileN / 2; ++i) {
        strip[i / 8 / kGroups][i / 8 % kGroups].values[i % 8] = sums[index * kTileN / 2 + i];
      }
    };
    uint32_t per_column[2 * kGroups];  // a lane's pairs of columns in one subtile
    const auto fetch = [&](int index) {
      if constexpr (kPerElement) {
        if (index < kSubtiles) subtile_at<T>(index, kWidth).fetch_async(p_.c);
        detail::close_copy_group();
      } else {
        fetch_columns(subtile_at<T>(index, kWidth), per_column);
      }
    };
    Subtile<T> staged{};
    const CUtensorMap* staged_map = nullptr;
    const auto send_staged = [&] {
      if (staged_map) send_by_tma(staged, *staged_map);
      cute::tma_store_arrive();
    };

    if (!kPerElement) fetch(0);
    wait_for_stores<0>();
#pragma unroll
    for (int index = 0; kPerElement && index < kRing - 1; ++index) fetch(index);
    take_strip(0);
    // Rolled, so that the code stays in the instruction cache.
#pragma unroll 1
    for (int first = 0;; first += kAcross) {
#pragma unroll
      for (int across = 0; across < kAcross; ++across) {
        const uint32_t index = first + across;
        auto& values = strip[across];
        const auto stage_output = [&](uint32_t turn, int output) {
          if constexpr (kPerElement) {
            wait_for_stores<0>();
            fetch(index + kRing - 1);
          } else {
            send_staged();
            wait_for_stores<kRing - 1>();
          }
          staged = subtile_at<T>(across, kWidth);
          staged.row += first / kAcross * kStripRows;
          staged.staging = storage_.subtiles[turn % kRing][warp_];
          staged_map = p_.maps + output;
#pragma unroll
          for (int group = 0; group < kGroups; ++group) staged.write_group(group, values[group]);
        };

        const Subtile<T> input = kPerElement ? subtile_at<T>(index, kWidth) : Subtile<T>{};
        if (kPerElement) wait_for_input();
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const Sums inputs =
              kPerElement ? input.read_group(group) : spread(per_column + 2 * group);
          if (kPerElement && group == 1) send_staged();
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            values[group].values[i] = functor.combine(values[group].values[i], inputs.values[i]);
          }
        }
        if (!kPerElement) fetch((across + 1) % kAcross);
        if (keeps) stage_output(2 * index, 1);
#pragma unroll
        for (int i = 0; i < 8 * kGroups; ++i) {
          values[i / 8].values[i % 8] = functor.finish(values[i / 8].values[i % 8]);
        }
        stage_output(keeps ? 2 * index + 1 : index, 0);
      }
      if (first + kAcross == kSubtiles) break;
      take_strip(kSubtiles / kAcross - 1);
    }
    send_staged();
  }

  template <int kPairs>
  __device__ __forceinline__ void fetch_columns(const Subtile<T>& subtile,
                                                uint32_t (&pairs)[kPairs]) const {
    const int count = p_.c.data ? subtile.cols : 0;
    const T* const own = static_cast<const T*>(p_.c.data) + subtile.col + subtile.lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      pairs[i] = i * 8 < count ? *reinterpret_cast<const uint32_t*>(own + i * 8) : 0;
    }
  }

  // Two pairs of columns, for each of a lane's two rows.
  __device__ __forceinline__ static Sums spread(const uint32_t* pairs) {
    const float2 left = Subtile<T>::unpack(pairs[0]), right = Subtile<T>::unpack(pairs[1]);
    return {left.x, left.y, left.x, left.y, right.x, right.y, right.x, right.y};
  }

  template <int kPending>
  __device__ __forceinline__ static void wait_for_stores() {
    cute::tma_store_wait<kPending>();
    __syncwarp();
  }

  __device__ __forceinline__ static void wait_for_input() {
    detail::wait_for_copies<kRing - 2>();
    __syncwarp();
  }

  template <class Out>
  __device__ __forceinline__ void fetch_c(const Subtile<Out>& subtile) const {
    if (subtile.empty()) return;
    subtile.template fetch<T, kUnroll>(p_.c, p_.access, p_.n - subtile.col);
  }

  template <class Out>
  __device__ __forceinline__ void send(const Subtile<Out>& subtile) const {
    // TMA writes the whole width of a subtile, which must not reach into the next tile.
    const bool fills_box = subtile.cols == Subtile<Out>::kCols ||
                           subtile.col + subtile.cols == p_.n;
    if (p_.d_by_tma && fills_box) return send_by_tma(subtile, p_.maps[0], p_.d_policy);
    __syncwarp();
    subtile.template store<kUnroll>(p_.d, p_.access);
  }

  template <class Out>
  __device__ __forceinline__ static void send_by_tma(const Subtile<Out>& subtile,
                                                     const CUtensorMap& map,
                                                     Policy policy = Policy::EVICT_NORMAL) {
    cute::tma_store_fence();
    __syncwarp();
    if (subtile.lane == 0) store_box(map, policy, subtile.staging, subtile.col, subtile.row, subtile.matrix);
  }

  // CuTe's store takes no L2 policy.
  __device__ __forceinline__ static void store_box(const CUtensorMap& map, Policy policy,
                                                   const char* staged, int x, int y, int matrix) {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint"
        " [%0, {%2, %3, %4}], [%1], %5;" ::"l"(&map),
        "r"(cute::cast_smem_ptr_to_uint(staged)), "r"(x), "r"(y), "r"(matrix), "l"(uint64_t(policy))
        : "memory");
  }

  const Params& p_;
  Storage& storage_;
  const WorkTile& work_;
  const int thread_, warp_;
};

}  // namespace cutlass_ops::sm90
