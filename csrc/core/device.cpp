#include "core/device.h"

#include <algorithm>

namespace cutlass_ops {
namespace {

constexpr int kKB = 1 << 10, kMB = 1 << 20;
constexpr double kShareOfPeak = 0.907;  // of its memory's rate, that an H100 reaches

// The H100's memory rate is measured; the others are about nine tenths of the datasheet's. Its
// tensor rate is scaled to the lower clock at which the datasheet quotes it.
// clang-format off
constexpr Device kTypical[] = {
    {70,  80,  96 * kKB,  6 * kMB,   1530, 0.82e6, 64,  32, 512,  0},    // V100
    {75,  40,  64 * kKB,  4 * kMB,   1590, 0.28e6, 64,  2,  512,  0},    // T4
    {80,  108, 163 * kKB, 40 * kMB,  1410, 1.8e6,  64,  32, 1024, 64},   // A100
    {86,  82,  99 * kKB,  6 * kMB,   1695, 0.84e6, 128, 2,  256,  0},    // RTX 3090
    {89,  128, 99 * kKB,  72 * kMB,  2520, 0.92e6, 128, 2,  256,  0},    // RTX 4090
    {90,  132, 227 * kKB, 50 * kMB,  1980, 3.04e6, 128, 64, 1893, 128, 120, 120},  // H100 SXM
    {100, 148, 227 * kKB, 126 * kMB, 1965, 7.0e6,  128, 64, 1024, 64},   // B200, by mma.sync
    {120, 170, 99 * kKB,  96 * kMB,  2410, 1.6e6,  128, 2,  256,  0},    // RTX 5090
};
// clang-format on

// The H20 and H800 are sm90 too, but have about 1 TFLOP/s of float64 where the H100 has 67. The
// driver does not tell them apart, so a card has that rate only if its name is known.
bool is_known_for_float64(std::string_view name) {
  return name.find("H100") != name.npos || name.find("H200") != name.npos;
}

}  // namespace

std::optional<Device> typical_device(int arch) {
  for (const Device& device : kTypical) {
    if (device.arch == arch) return device;
  }
  return std::nullopt;
}

std::vector<int> typical_archs() {
  std::vector<int> archs;
  for (const Device& device : kTypical) archs.push_back(device.arch);
  return archs;
}

Device real_device(std::string_view name, int arch, int sm_count, int shared_bytes,
                   int64_t l2_bytes, std::optional<double> peak_dram_bytes_per_us) {
  Device device = kTypical[0];
  for (const Device& typical : kTypical) {
    if (typical.arch <= arch) device = typical;
  }
  device.arch = arch;
  device.sm_count = sm_count;
  device.shared_bytes = shared_bytes;
  device.l2_bytes = l2_bytes;
  device.peak_dram_bytes_per_us = peak_dram_bytes_per_us;
  if (peak_dram_bytes_per_us) device.dram_bytes_per_us = kShareOfPeak * *peak_dram_bytes_per_us;
  if (arch == 90 && !is_known_for_float64(name)) {
    device.f64_rate = 1;
    device.f64_mma_rate = 2;
  }
  return device;
}

Device share_of(const Device& whole, int sm_count, int largest_cluster) {
  Device share = whole;
  share.sm_count = sm_count;
  share.sms_in_fours = std::min(sm_count, whole.sms_in_fours);
  share.sms_in_eights = std::min(sm_count, whole.sms_in_eights);
  share.largest_cluster = largest_cluster;
  return share;
}

}  // namespace cutlass_ops
