// Runs stock CUTLASS kernels on small integers, for survey_tiles.py. Prints one verdict for each.
#pragma once

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "cutlass/gemm/device/gemm.h"
#ifdef SURVEY_HOPPER
// clang-format off
#include "cutlass/epilogue/collective/collective_builder.hpp"
#include "cutlass/gemm/collective/collective_builder.hpp"
#include "cutlass/gemm/device/gemm_universal_adapter.h"
#include "cutlass/gemm/kernel/gemm_universal.hpp"
// clang-format on
#endif

using Row = cutlass::layout::RowMajor;
using Col = cutlass::layout::ColumnMajor;
using cutlass::gemm::GemmShape;

template <class T>
using Sum = std::conditional_t<sizeof(T) == 8, double, float>;

// Several tiles each way, a ragged edge, and enough K to go round the stages.
constexpr int kM = 552, kN = 568, kK = 1048;

template <class T>
struct Buffer {
  explicit Buffer(int count, int margin = 1 << 16) : values(count + 2 * margin), margin(margin) {
    for (T& value : values) value = T(float(std::rand() % 3 - 1));
    cudaMalloc(&memory, bytes());
    cudaMemcpy(memory, values.data(), bytes(), cudaMemcpyHostToDevice);
  }
  ~Buffer() { cudaFree(memory); }
  size_t bytes() const { return values.size() * sizeof(T); }
  T* data() const { return memory + margin; }

  std::vector<T> values;
  int margin;
  T* memory;
};

template <class T, class Out>
__global__ void multiply_plainly(const T* a, bool a_row, const T* b, bool b_row, const Out* c,
                                 Out* d) {
  const int m = blockIdx.x, n = threadIdx.x;
  float sum = float(c[m * kN + n]);
  for (int k = 0; k < kK; ++k) {
    sum += float(a[a_row ? m * kK + k : k * kM + m]) * float(b[b_row ? k * kN + n : n * kK + k]);
  }
  d[m * kN + n] = Out(sum);
}

// `launch(a, b, c, d)` computes d = a @ b + c, and returns whether it could.
template <class T, class Out, class LayoutA, class LayoutB, class Launch>
void judge(int index, const void* kernel, Launch launch) {
  alarm(20);
  const Buffer<T> a(kM * kK), b(kK * kN);
  const Buffer<Out> c(kM * kN);
  Buffer<Out> d(kM * kN), expected(kM * kN);
  cudaMemcpy(expected.memory, d.memory, d.bytes(), cudaMemcpyDeviceToDevice);
  multiply_plainly<<<kM, kN>>>(a.data(), std::is_same_v<LayoutA, Row>, b.data(),
                               std::is_same_v<LayoutB, Row>, c.data(), expected.data());
  cudaFuncAttributes compiled{};
  cudaFuncGetAttributes(&compiled, kernel);

  const bool launched = launch(a.data(), b.data(), c.data(), d.data());
  cudaGetLastError();
  const bool crashed = cudaDeviceSynchronize() != cudaSuccess;
  cudaMemcpy(d.values.data(), d.memory, d.bytes(), cudaMemcpyDeviceToHost);
  cudaMemcpy(expected.values.data(), expected.memory, d.bytes(), cudaMemcpyDeviceToHost);
  const char* verdict = crashed                       ? "crashes"
                        : !launched                   ? "does-not-launch"
                        : d.values == expected.values ? "right"
                                                      : "wrong-result";
  std::printf("verdict %d %s %d\n", index, verdict, compiled.numRegs);
  std::fflush(stdout);
  if (crashed) std::exit(1);
}

template <class T, class Out, class LayoutA, class LayoutB, class Arch, class Tile, class Warp,
          class Instruction, int kStages, int kAlignment, int kOutputAlignment>
void survey_2x(int index) {
  using Unit = std::conditional_t<Instruction::kM == 1, cutlass::arch::OpClassSimt,
                                  cutlass::arch::OpClassTensorOp>;
  using Gemm = cutlass::gemm::device::Gemm<
      T, LayoutA, T, LayoutB, Out, Row, Sum<T>, Unit, Arch, Tile, Warp, Instruction,
      cutlass::epilogue::thread::LinearCombination<Out, kOutputAlignment, Sum<T>, Sum<T>>,
      cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>, kStages, kAlignment, kAlignment,
      false, cutlass::arch::OpMultiplyAdd>;
  const auto kernel = reinterpret_cast<const void*>(cutlass::Kernel<typename Gemm::GemmKernel>);
  judge<T, Out, LayoutA, LayoutB>(index, kernel, [](T* a, T* b, Out* c, Out* d) {
    return Gemm()({{kM, kN, kK},
                   {a, LayoutA::packed({kM, kK})},
                   {b, LayoutB::packed({kK, kN})},
                   {c, kN},
                   {d, kN},
                   {1, 1}}) == cutlass::Status::kSuccess;
  });
}

#ifdef SURVEY_HOPPER
template <class Shape>
using Static = cute::Shape<cute::Int<Shape::kM>, cute::Int<Shape::kN>, cute::Int<Shape::kK>>;

template <class Stride>
Stride packed(int extent) {
  Stride stride{};
  if constexpr (cute::is_static_v<decltype(cute::get<0>(stride))>) {
    cute::get<1>(stride) = extent;
  } else {
    cute::get<0>(stride) = kK;
  }
  return stride;
}

// kStages of 0 takes all that fit.
template <class T, class Out, class LayoutA, class LayoutB, class Schedule, class Tile,
          class Cluster, int kStages, int kAlignment>
void survey_3x(int index) {
  using namespace cutlass;
  using Epilogue = typename epilogue::collective::CollectiveBuilder<
      arch::Sm90, arch::OpClassTensorOp, Static<Tile>, Static<Cluster>,
      epilogue::collective::EpilogueTileAuto, float, float, Out, Row, 8, Out, Row, 8,
      epilogue::NoSmemWarpSpecialized>::CollectiveOp;
  using Stages = std::conditional_t<kStages == 0, gemm::collective::StageCountAutoCarveout<1024>,
                                    gemm::collective::StageCount<kStages>>;
  using Mainloop = typename gemm::collective::CollectiveBuilder<
      arch::Sm90, arch::OpClassTensorOp, T, LayoutA, kAlignment, T, LayoutB, kAlignment, float,
      Static<Tile>, Static<Cluster>, Stages, Schedule>::CollectiveOp;
  using Kernel = gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>;
  const auto kernel = reinterpret_cast<const void*>(device_kernel<Kernel>);
  judge<T, Out, LayoutA, LayoutB>(index, kernel, [](T* a, T* b, Out* c, Out* d) {
    const typename Kernel::StrideD rows{kN, {}, 0};
    return gemm::device::GemmUniversalAdapter<Kernel>().run(
               {gemm::GemmUniversalMode::kGemm,
                {kM, kN, kK, 1},
                {a, packed<typename Kernel::StrideA>(kM), b, packed<typename Kernel::StrideB>(kN)},
                {{1, 1}, c, rows, d, rows}}) == Status::kSuccess;
  });
}
#endif
