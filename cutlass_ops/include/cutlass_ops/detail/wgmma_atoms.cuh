// CuTe's wgmma atoms, by their width. Its own selector would also parse the sparse ones, which
// takes longer than compiling a kernel.
#pragma once

#include "cute/arch/mma_sm90_desc.hpp"
#include "cute/arch/mma_sm90_gmma.hpp"

namespace cutlass_ops::detail {

namespace gmma = cute::SM90::GMMA;

template <int kWidth>
struct Atoms;
template <int kWidth>
struct ByteAtoms;

#define CUTLASS_OPS_ATOMS(N)                                            \
  template <>                                                           \
  struct Atoms<N> {                                                     \
    template <gmma::Major kA, gmma::Major kB>                           \
    using F16 = gmma::MMA_64x##N##x16_F32F16F16_SS<kA, kB>;             \
    template <gmma::Major kA, gmma::Major kB>                           \
    using Bf16 = gmma::MMA_64x##N##x16_F32BF16BF16_SS<kA, kB>;          \
    using Tf32 = gmma::MMA_64x##N##x8_F32TF32TF32_SS_TN<>;              \
    using Tf32FromRegisters = gmma::MMA_64x##N##x8_F32TF32TF32_RS_TN<>; \
  };
// For multiples of 16, which 8-bit operands have too.
#define CUTLASS_OPS_ALL_ATOMS(N)                                                                 \
  CUTLASS_OPS_ATOMS(N)                                                                           \
  template <>                                                                                    \
  struct ByteAtoms<N> {                                                                          \
    using Int8 = gmma::MMA_64x##N##x32_S32S8S8_SS_TN;                                            \
    template <bool kE5m2A, bool kE5m2B>                                                          \
    using Fp8 =                                                                                  \
        std::conditional_t<kE5m2A,                                                               \
                           std::conditional_t<kE5m2B, gmma::MMA_64x##N##x32_F32E5M2E5M2_SS_TN<>, \
                                              gmma::MMA_64x##N##x32_F32E5M2E4M3_SS_TN<>>,        \
                           std::conditional_t<kE5m2B, gmma::MMA_64x##N##x32_F32E4M3E5M2_SS_TN<>, \
                                              gmma::MMA_64x##N##x32_F32E4M3E4M3_SS_TN<>>>;       \
  };

// clang-format off
#define CUTLASS_OPS_WIDTHS(X, ALL) X(8) ALL(16) ALL(32) ALL(64) ALL(96) ALL(128) ALL(192) ALL(256)
#define CUTLASS_OPS_RARE_WIDTHS(X, ALL) \
  X(24) X(40) ALL(48) X(56) X(72) ALL(80) X(88) X(104) ALL(112) X(120) X(136) ALL(144) X(152) \
  ALL(160) X(168) ALL(176) X(184) X(200) ALL(208) X(216) ALL(224) X(232) ALL(240) X(248)
// clang-format on
CUTLASS_OPS_WIDTHS(CUTLASS_OPS_ATOMS, CUTLASS_OPS_ALL_ATOMS)
#ifdef CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
CUTLASS_OPS_RARE_WIDTHS(CUTLASS_OPS_ATOMS, CUTLASS_OPS_ALL_ATOMS)
#endif

}  // namespace cutlass_ops::detail
