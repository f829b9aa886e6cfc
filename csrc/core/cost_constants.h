// The prices of the cost model, fitted to an H100's times. See docs/tuning.md.
#pragma once

namespace cutlass_ops::cost {

// Launches, in microseconds. A kernel that fills the GPU leaves the next no room to set itself up.
constexpr double kWgmmaStart = 1.57;
constexpr double kFullStart = 1.45;
constexpr double kWgmmaFullStart = 0.275;
constexpr double kDirectFullStart = 0.526;
constexpr double kRepackStart = 4.04;
constexpr double kReduceStart = 1.18;
constexpr double kReduceLevel = 0.15;  // for each doubling of the slices

// Memory. A cost is relative to that of the plain case.
constexpr double kLatencyCycles = 1020;
constexpr double kL2BytesPerCycle = 30.9;    // for each SM, with all of them reading
constexpr double kAddedByStraddling = 0.12;  // cache lines, and as much again for sectors
constexpr double kAddedByTransposing = 0.543;
constexpr double kSavedByCachedCopy = 1.34;  // of its two trips through DRAM
constexpr double kReduceScatterCost = 13.6;

// The main loop of wgmma kernels.
constexpr double kSharedByteCycles = 0.00517;
constexpr double kRegisterFedStepCycles = 1110;
constexpr double kTmaRowCycles = 2.14;
constexpr double kAddedOutside = 1.38;        // to a row of a box that TMA fills with zeros
constexpr double kMergedByNeighbour = 0.178;  // of the requests to L2
constexpr double kQueueCycles = 0.0795;
constexpr double kAddedByLockstep = 0.0178;  // for each doubling of the cluster
constexpr double kSignalCycles = 48.9;       // to each block that shares an operand
// These two are about 0.02 over their fit, which gives ties to the 128 x 128 ping-pong tile.
constexpr double kAddedByCooperating = 0.115;
constexpr double kAddedByFewRegisters = 0.095;
constexpr double kFirstStepCost = 0.477;
constexpr double kAddedByCrowding = 0.0868;
constexpr double kStreamKCycles = 10800;

// The epilogue of wgmma kernels.
constexpr double kTileCycles = 409;
constexpr double kSubtileCycles = 401;
constexpr double kVectorSubtileCycles = 803;  // to move a subtile without TMA
constexpr double kElementSubtileCost = 2.47;
constexpr double kElementFetchCost = 2.61;  // of c, over that of the result
constexpr double kFewRegistersCost = 1.94;

// The other kernels, in an SM's cycles for one warp's work.
constexpr double kLoneWarpCost = 12.3;  // with no other warp to hide its stalls
constexpr double kLoneDmmaCost = 2.05;  // the same for float64 tensor cores
constexpr double kSetupCycles = 35;
constexpr double kDirectSetupCycles = 145;
constexpr double kShuffleCycles = 253;

// Of fixed tiles: a main loop for 128 bytes of shared memory, and 32 elements in or out.
constexpr double kMmaCycles = 0.373;
constexpr double kSimtCycles = 1.01;
constexpr double kSlicedCycles = 1.01;
constexpr double kShallowCycles = 1.28;
constexpr double kElementLoadCycles = 1.11;
constexpr double kShallowElementLoadCost = 3.14;
constexpr double kStoreCycles = 4.26;
constexpr double kShallowStoreCost = 0.129;
constexpr double kScatterCost = 4.94;
constexpr double kAddedByC = 5.8;

// Of packed and streaming kernels.
constexpr double kCopyCycles = 4.67;
constexpr double kVectorsToStartRun = 16.4;
constexpr double kUnitCycles = 27.1;
constexpr double kAccessCycles = 1.49;  // of shared memory
constexpr double kAddedByPackedC = 12.2;
constexpr double kFinishCycles = 43.5;

}  // namespace cutlass_ops::cost
