#include <mma.h>

#include "kernels/common/output.cuh"
#include "kernels/common/pdl.cuh"
#include "kernels/common/runtime.h"
#include "kernels/timing/wmma_baseline.h"

namespace cutlass_ops {
namespace {

namespace wmma = nvcuda::wmma;

constexpr int kSide = 16;
constexpr int kWarpsPerSide = 4;

struct Params {
  Domain domain;
  View a, b;
  Output out;
};

template <class Sum>
__global__ void naive_wmma(const Params p) {
  const int64_t row = (int64_t(blockIdx.x) * kWarpsPerSide + threadIdx.y) * kSide;
  const int64_t col = (int64_t(blockIdx.y) * kWarpsPerSide + threadIdx.z) * kSide;
  wait_for_earlier_kernels();
  if (row >= p.domain.m || col >= p.domain.n) return;

  wmma::fragment<wmma::matrix_a, kSide, kSide, kSide, f16, wmma::col_major> a;
  wmma::fragment<wmma::matrix_b, kSide, kSide, kSide, f16, wmma::col_major> b;
  wmma::fragment<wmma::accumulator, kSide, kSide, kSide, Sum> sums, c;
  wmma::fill_fragment(sums, Sum(0.0f));
  for (int64_t k = 0; k < p.domain.k; k += kSide) {
    wmma::load_matrix_sync(a, address_of<f16>(p.a, 0, row, k), p.a.col_stride);
    wmma::load_matrix_sync(b, address_of<f16>(p.b, 0, k, col), p.b.col_stride);
    wmma::mma_sync(sums, a, b, sums);
  }
  const auto& [d_view, c_view, alpha, beta] = p.out;
  wmma::load_matrix_sync(c, address_of<Sum>(c_view, 0, row, col), c_view.row_stride,
                         wmma::mem_row_major);
  for (int i = 0; i < c.num_elements; ++i) {
    c.x[i] = Sum(float(alpha) * float(sums.x[i]) + float(beta) * float(c.x[i]));
  }
  wmma::store_matrix_sync(address_of<Sum>(d_view, 0, row, col), c, d_view.row_stride,
                          wmma::mem_row_major);
}

}  // namespace

cudaError_t wmma_baseline(const Launch& launch) {
  static DeviceFunction narrow(naive_wmma<f16>), wide(naive_wmma<f32>);
  const dim3 blocks(ceil_div(launch.m, kSide * kWarpsPerSide),
                    ceil_div(launch.n, kSide * kWarpsPerSide));
  const Params params{launch, launch.a, launch.b, launch.out};
  return (launch.out.d.dtype == DType::f32 ? wide : narrow)
      .launch({blocks, dim3(32, kWarpsPerSide, kWarpsPerSide)}, &params, launch.device,
              launch.stream);
}

}  // namespace cutlass_ops
