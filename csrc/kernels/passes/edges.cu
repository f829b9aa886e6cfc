// A column of blocks takes one edge of one group, and leaves at once if that is not shared.
#include "core/group_limits.h"
#include "kernels/common/lanes.cuh"
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/passes/passes.h"

namespace cutlass_ops {
namespace {

constexpr int kAcross = kScaleBlock / kVectorBytes, kDown = 32, kBlocksOfEdge = 8;

struct Params {
  const char *a, *b;
  int64_t a_pitch, b_pitch, m, n, pitch;
  const int32_t* offsets;
  int k;
  char* edges;
};

__global__ void __launch_bounds__(kAcross* kDown) copy_shared_blocks(const Params p) {
  wait_for_earlier_kernels();
  launch_dependents();
  const int group = blockIdx.x / 2, is_last = blockIdx.x % 2;
  int begin = 0;
  for (int before = threadIdx.x % 32; before < group; before += 32)
    begin = max(begin, p.offsets[before]);
  begin = min(across_lanes<32>(begin, [](int x, int y) { return max(x, y); }), p.k);
  const int end = min(p.offsets[group], p.k);
  if (end <= begin || (is_last ? end : begin) % kScaleBlock == 0) return;

  const int across = threadIdx.x % kAcross * kVectorBytes;
  const int col = (is_last ? end - 1 : begin) / kScaleBlock * kScaleBlock + across;
#pragma unroll 4
  for (int64_t row = blockIdx.y * kDown + threadIdx.x / kAcross; row < p.m + p.n;
       row += kBlocksOfEdge * kDown) {
    const char* const from =
        (row < p.m ? p.a + row * p.a_pitch : p.b + (row - p.m) * p.b_pitch) + col;
    uint4 words{};
    if (col >= begin && col + kVectorBytes <= end) {
      words = *reinterpret_cast<const uint4*>(from);
    } else if (col + kVectorBytes > begin && col < end) {
      char bytes[kVectorBytes];
#pragma unroll
      for (int i = 0; i < kVectorBytes; ++i)
        bytes[i] = col + i >= begin && col + i < end ? from[i] : 0;
      memcpy(&words, bytes, sizeof(words));
    }
    *reinterpret_cast<uint4*>(p.edges + row * p.pitch + int64_t(blockIdx.x) * kScaleBlock +
                              across) = words;
  }
}

}  // namespace

cudaError_t copy_edges(const Launch& launch) {
  static DeviceFunction function(copy_shared_blocks);
  const Params params{static_cast<const char*>(launch.a.data),
                      static_cast<const char*>(launch.b.data),
                      launch.a.row_stride,
                      launch.b.col_stride,
                      launch.m,
                      launch.n,
                      edge_columns(launch.batch),
                      launch.extras.offsets,
                      int(launch.k),
                      static_cast<char*>(launch.scratch)};
  const Grid grid{dim3(2 * launch.batch, kBlocksOfEdge), kAcross * kDown};
  return function.launch(grid, &params, launch.device, launch.stream);
}

}  // namespace cutlass_ops
