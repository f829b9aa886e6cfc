// A GPU, or a stream's share of one, as data, so that selection can be asked about one that is not
// there.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "core/types.h"

namespace cutlass_ops {

struct Device {
  int arch;
  int sm_count;
  int shared_bytes;  // the most that one block may use
  int64_t l2_bytes;
  double cycles_per_us;
  double dram_bytes_per_us;
  // Multiply-adds per SM and cycle. Tensor core rates are 0 where there is no such instruction.
  double f32_rate, f64_rate, f16_mma_rate, f64_mma_rate;
  // A cluster lies within one group of SMs, so larger ones leave some SMs out.
  int sms_in_fours = 0, sms_in_eights = 0;
  int largest_cluster = kMaxClusterSize;
  // Of a real card.
  std::optional<double> peak_dram_bytes_per_us;

  // The part of L2 that can be counted on to keep operands from one wave to the next.
  double operand_cache_bytes() const { return l2_bytes / 4.0; }

  bool has_fast_float64() const { return f64_mma_rate >= f32_rate / 2; }

  int resident_clusters(int size) const {
    if (size > largest_cluster) return 0;
    return (size == 8 ? sms_in_eights : size == 4 ? sms_in_fours : sm_count) / size;
  }
};

// The best known card of an architecture: V100, T4, A100, RTX 3090, RTX 4090, H100 and so on.
std::optional<Device> typical_device(int arch);

std::vector<int> typical_archs();

// A real card, with the rates of the nearest typical one.
Device real_device(std::string_view name, int arch, int sm_count, int shared_bytes,
                   int64_t l2_bytes, std::optional<double> peak_dram_bytes_per_us = {});

// Some of the SMs of `whole`, in groups of `largest_cluster`, as a green context has them.
Device share_of(const Device& whole, int sm_count, int largest_cluster);

}  // namespace cutlass_ops
