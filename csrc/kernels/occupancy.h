// How much of the current GPU clusters can fill.
#pragma once

namespace cutlass_ops {

// The SMs that clusters of this size reach when each block takes a whole SM's shared memory.
int clustered_sms(int cluster_size, int sm_count, int shared_bytes);

}  // namespace cutlass_ops
