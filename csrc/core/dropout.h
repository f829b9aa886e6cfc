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

// Philox 4x32 with seven rounds, the fewest that pass BigCrush (Salmon et al., 2011). The seed is
// part of the counter, so that the keys are constants and take no registers. `mask` is under 16.
constexpr Draws draw(uint64_t seed, uint32_t mask, uint32_t row, uint32_t col) {
  Draws own{{col / kDrawnTogether | mask << 28, uint32_t(seed), row, uint32_t(seed >> 32)}};
  for (uint32_t round = 1; round <= 7; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * own.pairs[0];
    const uint64_t second = uint64_t{0xCD9E8D57} * own.pairs[2];
    own = {{uint32_t(second >> 32) ^ own.pairs[1] ^ round * 0x9E3779B9, uint32_t(second),
            uint32_t(first >> 32) ^ own.pairs[3] ^ round * 0xBB67AE85, uint32_t(first)}};
  }
  return own;
}

}  // namespace cutlass_ops
