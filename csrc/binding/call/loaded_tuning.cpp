#include "binding/call/loaded_tuning.h"

#include <atomic>
#include <memory>
#include <mutex>

namespace cutlass_ops {
namespace {

using Tunings = std::shared_ptr<const std::map<int, Tuning>>;

std::mutex mutex;
Tunings latest;
std::atomic<uint64_t> latest_serial = 0;

}  // namespace

void load_tunings(std::map<int, Tuning> tunings) {
  const std::lock_guard lock(mutex);
  for (auto& [slot, tuning] : tunings) tuning.serial = latest_serial + 1;
  latest = std::make_shared<const std::map<int, Tuning>>(std::move(tunings));
  ++latest_serial;
}

const Tuning* loaded_tuning(int slot) {
  thread_local Tunings own;
  thread_local uint64_t own_serial = 0;
  if (own_serial != latest_serial) {
    const std::lock_guard lock(mutex);
    own = latest;
    own_serial = latest_serial;
  }
  if (!own) return nullptr;
  const auto found = own->find(slot);
  return found == own->end() ? nullptr : &found->second;
}

}  // namespace cutlass_ops
