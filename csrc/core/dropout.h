// Which values an adapter's dropout keeps. Any pass can draw its part of a mask again, so none is
// stored.
#pragma once

#include <cstdint>

namespace cutlass_ops {

// Each value of a run of eight gets 15 random bits, and is kept if they reach the threshold.
constexpr int kDrawnTogether = 8;
constexpr uint32_t kDropAll = 1 << 15;

constexpr uint32_t dropout_threshold(double probability) { return probability * kDropAll + 0.5; }

struct Draws {
  uint32_t pairs[kDrawnTogether / 2];

  constexpr bool keeps(int place, uint32_t threshold) const {
    return (pairs[place / 2] >> place % 2 * 16) % kDropAll >= threshold;
  }
};

struct Product {
  uint32_t low, high;
};

// Philox 4x32 with seven rounds, the fewest that pass BigCrush (Salmon et al., 2011). The seed is
// part of the counter, so that the keys are constants and take no registers. `mask` is under 16,
// and multiply() gives the Product of two words.
template <class Multiply>
constexpr Draws draw(uint64_t seed, uint32_t mask, uint32_t row, uint32_t col, Multiply multiply) {
  Draws own{{col / kDrawnTogether | mask << 28, uint32_t(seed), row, uint32_t(seed >> 32)}};
  for (uint32_t round = 1; round <= 7; ++round) {
    const Product first = multiply(0xD2511F53, own.pairs[0]);
    const Product second = multiply(0xCD9E8D57, own.pairs[2]);
    own = {{second.high ^ own.pairs[1] ^ round * 0x9E3779B9, second.low,
            first.high ^ own.pairs[3] ^ round * 0xBB67AE85, first.low}};
  }
  return own;
}

}  // namespace cutlass_ops
