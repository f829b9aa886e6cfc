// The prices of the cost model, fitted to an H100's times. See docs/tuning.md.
#pragma once

namespace cutlass_ops::cost {

// Launches, in microseconds. A kernel that fills the GPU leaves the next no room to set itself up.
constexpr double kWgmmaStart = 1.62;
constexpr double kFullStart = 1.42;
constexpr double kWgmmaFullStart = 0.357;
constexpr double kDirectFullStart = 0.4;
constexpr double kRepackStart = 6.47;
constexpr double kPointwiseStart = 2;  // of one of torch's, which does not overlap the product
constexpr double kReduceStart = 0.713;
constexpr double kReduceLevel = 0.122;  // for each doubling of the slices

// Memory. A cost is relative to that of the plain case.
constexpr double kLatencyCycles = 1050;
constexpr double kL2BytesPerCycle = 50.7;     // for each SM, with all of them reading
constexpr double kAddedByStraddling = 0.199;  // cache lines, and as much again for sectors
constexpr double kAddedByTransposing = 0.444;
constexpr double kSavedByCachedCopy = 1.14;  // of its two trips through DRAM
constexpr double kAddedBySwapping = 0.0104;
constexpr double kReduceScatterCost = 14.1;

// The main loop of wgmma kernels.
constexpr double kWgmmaCost = 0.864;
constexpr double kPingpongStepCycles = 23.3;
constexpr double kCooperativeStepCycles = 15.1;
constexpr double kRegisterFedStepCycles = 195;
constexpr double kSharedByteCycles = 0.00452;
constexpr double kWrittenByteCycles = 0.00277;
constexpr double kTmaRowCycles = 1.61;
constexpr double kArrivingRowCycles = 1.25;
constexpr double kShortRowCost = 0.999;
constexpr double kAddedOutside = 1.51;        // to a row of a box that TMA fills with zeros
constexpr double kMergedByNeighbour = 0.148;  // of the requests to L2
constexpr double kQueueCycles = 0.0606;
constexpr double kLoaderStepCycles = 192;
constexpr double kTmaBoxCycles = 62.6;
constexpr double kSignalCycles = 12.4;  // to each block that shares an operand
constexpr double kStageCycles = 1130;
constexpr double kSignalledStageCycles = 192;
constexpr double kAddedByLockstep = 0.0105;  // for each doubling of the cluster
constexpr double kFirstStepCost = 0.408;
constexpr double kAddedByCrowding = 0.0578;
constexpr double kSavedByEmptyWave = 0.0484;
constexpr double kWgmmaDramCost = 1.05;
constexpr double kWgmmaL2Cost = 1.65;
constexpr double kClusterStart = 0.121;
constexpr double kDrawnStart = 0.17;
constexpr double kJoinCycles = 500;
constexpr double kJoinedSumCycles = 0.1;
constexpr double kStreamKCycles = 11000;

// Energy.
constexpr double kMathEnergy = 0.475;
constexpr double kSharedByteEnergy = 0.0015;
constexpr double kL2ByteEnergy = 0.00929;
constexpr double kDramEnergy = 0.0913;
constexpr double kThrottling = 0.301;

// The epilogue of wgmma kernels.
constexpr double kTileCycles = 670;
constexpr double kSubtileCycles = 193;
constexpr double kDeferredCost = 1.07;
constexpr double kVectorSubtileCycles = 694;  // to move a subtile without TMA
constexpr double kSharedMoveCost = 0.679;
constexpr double kPartialSubtileCost = 0.256;
constexpr double kTransposedSubtileCost = 0.14;
constexpr double kElementSubtileCost = 2.58;
constexpr double kVectorFetchCost = 1.45;
constexpr double kElementFetchCost = 2.61;  // of c, over that of the result
constexpr double kFewRegistersCost = 1.39;

// The other kernels, in an SM's cycles for one warp's work.
constexpr double kLoneWarpCost = 6.92;  // with no other warp to hide its stalls
constexpr double kLoneDmmaCost = 1.5;   // the same for float64 tensor cores
constexpr double kSetupCycles = 30.9;
constexpr double kDirectSetupCycles = 133;
constexpr double kShuffleCycles = 114;

// Of fixed tiles: a main loop for 128 bytes of shared memory, and 32 elements in or out.
constexpr double kMmaCycles = 0.285;
constexpr double kSimtCycles = 0.986;
constexpr double kSlicedCycles = 1.01;
constexpr double kShallowCycles = 0.738;
constexpr double kElementLoadCycles = 1.07;
constexpr double kShallowElementLoadCost = 3.83;
constexpr double kStoreCycles = 4.4;
constexpr double kShallowStoreCost = 0.108;
constexpr double kScatterCost = 4.47;
constexpr double kAddedByC = 5.3;

// Of packed and streaming kernels.
constexpr double kCopyCycles = 5.82;
constexpr double kVectorsToStartRun = 17.4;
constexpr double kUnitCycles = 29.9;
constexpr double kAccessCycles = 1.8;  // of shared memory
constexpr double kAddedByPackedC = 5.75;
constexpr double kFinishCycles = 49.4;

}  // namespace cutlass_ops::cost
