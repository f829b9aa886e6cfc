// Remembers what select() chose: weighing the menu takes longer than a small product.
#pragma once

#include <random>
#include <unordered_map>

#include "core/select.h"

namespace cutlass_ops {

// For one thread. A device is known by its address.
class PlanCache {
 public:
  explicit PlanCache(const Menu& menu) : menu_(menu) {}

  // The plan stays valid until the next call.
  const Plan& select(const Problem& problem, const Device& device, const Request& request);

 private:
  struct Key {
    Problem problem;
    const Device* device;
    Request request;
    uint64_t tuning;  // its serial, since another may come to have its address

    bool operator==(const Key& other) const;
  };
  struct Hash {
    size_t operator()(const Key& key) const;
  };

  void forget_one();

  const Menu& menu_;
  std::minstd_rand random_;
  std::unordered_map<Key, Plan, Hash> plans_;
};

}  // namespace cutlass_ops
