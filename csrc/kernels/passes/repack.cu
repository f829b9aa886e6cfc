#include <algorithm>

#include "kernels/common/output.cuh"
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/passes/passes.h"

namespace cutlass_ops {
namespace {

constexpr int kThreads = 256;
constexpr int kVectorsPerThread = 4;
constexpr int kSide = 64;  // of the square that a block transposes

struct Work {
  RepackJob job;
  bool transposes;
  int64_t vectors_per_row, vectors, blocks;
};

struct Params {
  Work work[2];
};

template <class Word>
using Packet = Vector<Word, kVectorBytes / sizeof(Word)>;

// Reads 16 bytes from an address that is aligned to its element only.
template <class Word>
__device__ __forceinline__ Packet<Word> read_packet(const RepackJob& job, int64_t matrix,
                                                    int64_t row, int64_t col) {
  constexpr int kCount = kVectorBytes / sizeof(Word);
  const Word* start = address_of<Word>(job.source, matrix, row, col);
  const int64_t available = row < job.rows ? job.cols - col : 0;
  Packet<Word> packet;
  if (sizeof(Word) < 4 && job.source.col_stride == 1 && col > 0 &&
      available >= kCount + int(3 / sizeof(Word))) {
    // Whole 32-bit words, which may take in neighbours on either side: hence not at a row's ends.
    const int odd = reinterpret_cast<uintptr_t>(start) % 4;
    const auto* words = reinterpret_cast<const uint32_t*>(start - odd / sizeof(Word));
    const uint32_t loaded[] = {words[0], words[1], words[2], words[3], odd ? words[4] : 0};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      reinterpret_cast<uint32_t*>(&packet)[i] = __funnelshift_r(loaded[i], loaded[i + 1], 8 * odd);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      packet.values[i] = i < available ? start[i * job.source.col_stride] : Word(0);
    }
  }
  return packet;
}

template <class Word>
__device__ __forceinline__ void copy_rows(const Work& work, int64_t block) {
  const RepackJob& job = work.job;
  const int64_t first = block * kThreads * kVectorsPerThread + threadIdx.x;
  Packet<Word> packets[kVectorsPerThread];
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    const uint64_t index = first + i * kThreads;
    if (index >= work.vectors) continue;
    const uint64_t flat_row = index / work.vectors_per_row;
    const uint64_t matrix = job.batch > 1 ? flat_row / job.padded_rows : 0;
    packets[i] = read_packet<Word>(
        job, matrix, flat_row - matrix * job.padded_rows,
        (index - flat_row * work.vectors_per_row) * (kVectorBytes / sizeof(Word)));
  }
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    const int64_t index = first + i * kThreads;
    if (index < work.vectors) static_cast<Packet<Word>*>(job.target.data)[index] = packets[i];
  }
}

template <class Word>
__device__ __forceinline__ void transpose_square(const Work& work, uint64_t block) {
  __shared__ Word square[kSide][kSide + ceil_div(4, sizeof(Word))];
  constexpr int kStep = kThreads / kSide;
  const RepackJob& job = work.job;
  const uint64_t across = ceil_div(job.target.row_stride, kSide);
  const uint64_t down = ceil_div(job.padded_rows, kSide);
  const int64_t col = block % across * kSide, row = block / across % down * kSide;
  const int64_t matrix = block / across / down;
  const int fast = threadIdx.x % kSide, slow = threadIdx.x / kSide;

  const Word* source = address_of<Word>(job.source, matrix, row + fast, col + slow);
  const int readable = row + fast < job.rows ? min(job.cols - col - slow, int64_t{kSide}) : 0;
#pragma unroll
  for (int i = 0; i < kSide; i += kStep) {
    square[slow + i][fast] = i < readable ? source[i * job.source.col_stride] : Word(0);
  }
  __syncthreads();
  Word* target = address_of<Word>(job.target, matrix, row + slow, col + fast);
  const int writable =
      col + fast < job.target.row_stride ? min(job.padded_rows - row - slow, int64_t{kSide}) : 0;
#pragma unroll
  for (int i = 0; i < kSide; i += kStep) {
    if (i < writable) target[i * job.target.row_stride] = square[fast][slow + i];
  }
  __syncthreads();
}

template <class Word>
__global__ void __launch_bounds__(kThreads) repack_operands(const __grid_constant__ Params params) {
  launch_dependents();
  wait_for_earlier_kernels();
  const int64_t firsts = params.work[0].blocks, total = firsts + params.work[1].blocks;
  for (int64_t block = blockIdx.x; block < total; block += gridDim.x) {
    const Work& work = params.work[block >= firsts];
    const int64_t own = block >= firsts ? block - firsts : block;
    work.transposes ? transpose_square<Word>(work, own) : copy_rows<Word>(work, own);
  }
}

Work describe(const RepackJob& job) {
  if (job.batch == 0) return {};
  Work work{job};
  // A square is mostly empty on a narrow matrix, where the cache already merges strided reads.
  work.transposes = job.source.row_stride > 0 && job.source.col_stride > job.source.row_stride &&
                    std::min(job.rows, job.cols) >= kSide / 4;
  work.vectors_per_row = job.target.row_stride * size_of(job.target.dtype) / kVectorBytes;
  work.vectors = job.batch * job.padded_rows * work.vectors_per_row;
  work.blocks = work.transposes ? job.batch * ceil_div(job.padded_rows, kSide) *
                                      ceil_div(job.target.row_stride, kSide)
                                : ceil_div(work.vectors, kThreads * kVectorsPerThread);
  return work;
}

}  // namespace

cudaError_t repack(const RepackJob (&jobs)[2], int device, cudaStream_t stream) {
  const Params params{{describe(jobs[0]), describe(jobs[1])}};
  const unsigned blocks = std::min<int64_t>(params.work[0].blocks + params.work[1].blocks, 1 << 30);
  if (blocks == 0) return cudaSuccess;
  static DeviceFunction by_size[] = {repack_operands<uint8_t>, repack_operands<uint16_t>,
                                     repack_operands<uint32_t>, repack_operands<uint64_t>};
  const int size = size_of(jobs[jobs[0].batch == 0].target.dtype);
  return by_size[__builtin_ctz(size)].launch({blocks, kThreads}, &params, device, stream);
}

}  // namespace cutlass_ops
