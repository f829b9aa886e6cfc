// Kernels that may run at once must not share a counter. So each stream has one, and so has each
// capture on it, since two graphs of one stream can replay on two.
#include <map>
#include <mutex>
#include <vector>

#include "kernels/primary_context.h"
#include "kernels/tile_counters.h"

namespace cutlass_ops {
namespace {

constexpr int kCounters = 4096;

// Loaded as zeros with the code, so that a first call inside a capture allocates nothing.
__device__ uint32_t counters[kCounters];

struct Pool {
  // A capture's id and its stream's handle, or else a stream's id and null.
  using Owner = std::pair<unsigned long long, cudaStream_t>;

  explicit Pool(int device) {
    uint32_t* first = nullptr;
    in_primary_context(device,
                       [&] { cudaGetSymbolAddress(reinterpret_cast<void**>(&first), counters); });
    for (int index = 0; first && index < kCounters; ++index) free.push_back(first + index);
  }

  std::map<Owner, uint32_t*> taken;
  std::vector<uint32_t*> free;
};

// Never freed, since the driver may end a lease while the process exits.
std::mutex& mutex = *new std::mutex;
std::map<int, Pool>& pools = *new std::map<int, Pool>;

struct Lease {
  Pool& pool;
  Pool::Owner owner;
};

// The driver calls this once the graph, its instances and their replays are all gone.
void end_lease(void* pointer) {
  const Lease* lease = static_cast<Lease*>(pointer);
  const std::lock_guard lock(mutex);
  lease->pool.free.push_back(lease->pool.taken.extract(lease->owner).mapped());
  delete lease;
}

}  // namespace

uint32_t* tile_counter(int device, cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  cudaGraph_t graph = nullptr;
  Pool::Owner owner{0, stream};
  if (cudaStreamGetCaptureInfo(stream, &status, &owner.first, &graph)) return nullptr;
  if (status == cudaStreamCaptureStatusInvalidated) return nullptr;
  const bool captures = status == cudaStreamCaptureStatusActive;
  if (!captures) {
    owner.second = nullptr;
    if (cudaStreamGetId(stream, &owner.first)) return nullptr;
  }

  std::unique_lock lock(mutex);
  Pool& pool = pools.try_emplace(device, device).first->second;
  if (const auto own = pool.taken.find(owner); own != pool.taken.end()) return own->second;
  if (pool.free.empty()) return nullptr;
  uint32_t* const counter = pool.taken[owner] = pool.free.back();
  pool.free.pop_back();
  lock.unlock();

  cudaUserObject_t lease;
  if (captures && (cudaUserObjectCreate(&lease, new Lease{pool, owner}, end_lease, 1,
                                        cudaUserObjectNoDestructorSync) ||
                   cudaGraphRetainUserObject(graph, lease, 1, cudaGraphUserObjectMove))) {
    // The counter just stays taken. torch would report the error from its next launch.
    cudaGetLastError();
  }
  return counter;
}

int free_tile_counters(int device) {
  const std::lock_guard lock(mutex);
  return pools.try_emplace(device, device).first->second.free.size();
}

}  // namespace cutlass_ops
