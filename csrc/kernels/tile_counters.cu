// Kernels that may run at once must not share a counter. So a stream has one, and so has each
// capture on it, since two graphs of one stream can replay on two.
//
// CUDA does not tell when a stream is destroyed, so only the first streams keep theirs. Later ones
// borrow a counter for each launch, and an event tells when it is free again.
#include <list>
#include <map>
#include <mutex>
#include <vector>

#include "kernels/primary_context.h"
#include "kernels/tile_counters.h"

namespace cutlass_ops {
namespace {

constexpr int kCounters = 4096;
// torch's own pools have 128 streams.
constexpr int kMostKeepingStreams = 160;

// Loaded as zeros with the code, so that a first call inside a capture allocates nothing.
__device__ uint32_t counters[kCounters];

struct Loan {
  uint32_t* counter;
  cudaEvent_t done;
};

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
  std::list<Loan> loans;  // the oldest first
  int keeping_streams = 0;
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

// Clears the error, which torch would report from its next launch.
bool fails(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();
  return status != cudaSuccess;
}

// Takes back the counters whose kernels have ended. It calls the driver without the lock, which the
// driver's own thread takes to end a lease.
void collect_loans(Pool& pool, std::unique_lock<std::mutex>& lock, bool past_running_ones) {
  if (pool.loans.empty()) return;
  std::list<Loan> loans;
  loans.swap(pool.loans);
  lock.unlock();
  std::vector<uint32_t*> returned;
  // Otherwise a query would spoil a capture on any thread.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  for (auto loan = loans.begin(); loan != loans.end();) {
    if (fails(cudaEventQuery(loan->done))) {
      loan = past_running_ones ? std::next(loan) : loans.end();
      continue;
    }
    fails(cudaEventDestroy(loan->done));
    returned.push_back(loan->counter);
    loan = loans.erase(loan);
  }
  cudaThreadExchangeStreamCaptureMode(&mode);
  lock.lock();
  pool.loans.splice(pool.loans.begin(), loans);
  pool.free.insert(pool.free.end(), returned.begin(), returned.end());
}

}  // namespace

TileCounter::TileCounter(int device, cudaStream_t stream) : device_(device), stream_(stream) {
  cudaStreamCaptureStatus status;
  cudaGraph_t graph = nullptr;
  Pool::Owner owner{0, stream};
  if (fails(cudaStreamGetCaptureInfo(stream, &status, &owner.first, &graph))) return;
  if (status == cudaStreamCaptureStatusInvalidated) return;
  const bool captures = status == cudaStreamCaptureStatusActive;
  if (!captures) {
    owner.second = nullptr;
    if (fails(cudaStreamGetId(stream, &owner.first))) return;
  }

  std::unique_lock lock(mutex);
  Pool& pool = pools.try_emplace(device, device).first->second;
  if (!pool.taken.count(owner)) collect_loans(pool, lock, pool.free.empty());
  if (const auto own = pool.taken.find(owner); own != pool.taken.end()) {
    counter_ = own->second;
    return;
  }
  if (pool.free.empty()) return;
  counter_ = pool.free.back();
  pool.free.pop_back();
  is_loan_ = !captures && pool.keeping_streams == kMostKeepingStreams;
  if (is_loan_) return;
  pool.taken[owner] = counter_;
  pool.keeping_streams += !captures;
  lock.unlock();

  // If a call fails, here or below, the counter just stays taken.
  cudaUserObject_t lease;
  if (captures && !fails(cudaUserObjectCreate(&lease, new Lease{pool, owner}, end_lease, 1,
                                              cudaUserObjectNoDestructorSync))) {
    fails(cudaGraphRetainUserObject(graph, lease, 1, cudaGraphUserObjectMove));
  }
}

TileCounter::~TileCounter() {
  cudaEvent_t done;
  if (!is_loan_ || fails(cudaEventCreateWithFlags(&done, cudaEventDisableTiming))) return;
  if (fails(cudaEventRecord(done, stream_))) {
    fails(cudaEventDestroy(done));
    return;
  }
  const std::lock_guard lock(mutex);
  pools.at(device_).loans.push_back({counter_, done});
}

int free_tile_counters(int device) {
  std::unique_lock lock(mutex);
  Pool& pool = pools.try_emplace(device, device).first->second;
  collect_loans(pool, lock, true);
  return pool.free.size();
}

}  // namespace cutlass_ops
