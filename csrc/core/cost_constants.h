// The prices of the cost model, fitted to Hopper's times. See docs/tuning.md.
#pragma once

namespace cutlass_ops::cost {

// Launches, in microseconds. A kernel that fills the GPU leaves the next no room to set itself up.
constexpr double kWgmmaStart = 1.59;
constexpr double kFullStart = 1.19;
constexpr double kWgmmaFullStart = 0.229;
constexpr double kDirectFullStart = 0.406;
constexpr double kBlockStart = 0.0012;  // the GPU starts one block at a time
constexpr double kRepackStart = 4.56;
constexpr double kPointwiseStart = 2;  // of one of torch's, which does not overlap the product
constexpr double kReduceStart = 1.25;
constexpr double kReduceLevel = 0.101;  // for each doubling of the slices

// Memory. A cost is relative to that of the plain case.
constexpr double kLatencyCycles = 1070;
constexpr double kL2BytesPerCycle = 49;       // for each SM, with all of them reading
constexpr double kAddedByStraddling = 0.123;  // cache lines, and as much again for sectors
constexpr double kShortRunBytes = 9.92;       // as if added to each run that is read from DRAM
constexpr double kShortColumnRunBytes = 3.65;
constexpr double kAddedByUnalignedResult = 1.33;
constexpr double kShortWrittenRunBytes = 6.76;
constexpr double kAddedByTransposing = 0.757;
constexpr double kSavedByCachedCopy = 0.564;  // of its two trips through DRAM
constexpr double kAddedBySwapping = 0.00797;
constexpr double kReduceScatterCost = 9.68;
constexpr double kUnalignedMirrorBytes = 14;  // as if added to each element of the result

// The main loop of wgmma kernels, in cycles for one step of K.
constexpr double kWgmmaCost = 0.978;
constexpr double kPingpongStepCycles = 9.66;
constexpr double kCooperativeStepCycles = 20.3;
constexpr double kRegisterFedStepCycles = 194;
constexpr double kSharedByteCycles = 0.00451;
constexpr double kReadOfACost = 1.42;  // over that of b
constexpr double kWrittenByteCycles = 0.00435;
constexpr double kAddedByLockstep = 0.00366;  // for each block that shares an operand
constexpr double kTurnCycles = 261;           // for each tile of a ping-pong kernel

// Their loads.
constexpr double kTmaRowCycles = 1.74;
constexpr double kAddedOutside = 2.9;  // to a row of a box that TMA fills with zeros
constexpr double kAddedPastK = 1.16;
constexpr double kArrivingRowCycles = 0.739;
constexpr double kShortRowCost = 0.595;
constexpr double kColumnLoadCost = 0.862;  // of an operand whose rows run along M or N
constexpr double kNeighbours = 45.7;  // so many SMs have their requests for a cache line merged
constexpr double kMergedByNeighbour = 0.113;  // of the requests to L2
constexpr double kQueueCycles = 0.116;
constexpr double kLoaderStepCycles = 160;
constexpr double kTmaBoxCycles = 18.4;
constexpr double kSignalCycles = 8.08;  // to each block that shares an operand
constexpr double kStageCycles = 1180;   // from freeing a stage until it is full again
constexpr double kMissCycles = 911;
constexpr double kSignalledStageCycles = 205;
constexpr double kWgmmaDramCost = 0.882;
constexpr double kAddedByCrowding = 0.0953;
constexpr double kAddedByIdleSms =
    0.31;  // if all were, since each keeps only so many loads in flight
constexpr double kTmaL2BytesPerCycle = 35.3;

// Their start, in microseconds and steps, and their end, in cycles.
constexpr double kClusterStart = 0.0798;
constexpr double kDrawnStart = 0.122;
constexpr double kDrawCycles = 1900;  // from one ticket to the next
constexpr double kFirstStepCost = 0.326;
constexpr double kJoinCycles = 590;
constexpr double kJoinedSumCycles = 0.334;
constexpr double kTwoWayCost = 0.55;  // where each of two blocks finishes half of the tile
constexpr double kFourSlicesCost = 1.95;
constexpr double kStreamKCycles = 11100;
constexpr double kShareCycles = 11300;

// Their energy, as an SM's cycles at the power limit. For DRAM, as the whole card's microseconds.
constexpr double kMathEnergy = 0.872;
constexpr double kSharedByteEnergy = 0.000556;
constexpr double kWrittenByteEnergy = 0.001;
constexpr double kL2ByteEnergy = 0.00151;
constexpr double kDramMegabyteEnergy = 0.0353;

// Their epilogue.
constexpr double kTileCycles = 191;
constexpr double kSubtileCycles = 439;
constexpr double kSavedByIdleWarps = 0.378;  // whose rows lie past the matrix
constexpr double kCooperativeStoreCost = 0.689;
constexpr double kOverlappedStoreCost = 1.08;  // beside the main loop of the other warp group
constexpr double kDeferredCost = 0.936;  // where half of the stores wait for the next main loop
constexpr double kVectorSubtileCycles = 1310;  // to move a subtile without TMA
constexpr double kPartialSubtileCost = 0.0206;
constexpr double kTransposedSubtileCost = 0.0717;
constexpr double kElementSubtileCost = 2.45;
constexpr double kVectorFetchCost = 0.715;
constexpr double kColdFetchCycles = 1130;
constexpr double kElementFetchCost = 2.43;  // of c, over that of the result
constexpr double kFewRegistersCost = 1.45;

// The other kernels, in an SM's cycles for one warp's work.
constexpr double kLoneWarpCost = 11.6;   // with no other warp to hide its stalls
constexpr double kLoneDmmaCost = 0.799;  // the same for float64 tensor cores
constexpr double kSetupCycles = 22.6;
constexpr double kDirectSetupCycles = 121;
constexpr double kDirectLoadCycles = 8.61;  // of one element of each operand
constexpr double kShuffleCycles = 177;

// Of fixed tiles: a main loop for 128 bytes of shared memory, and 32 elements in or out.
constexpr double kMmaCycles = 0.332;
constexpr double kFloat64DmmaCycles = 0.188;
constexpr double kSimtCycles = 1;
constexpr double kSlicedCycles = 0.959;
constexpr double kShallowCycles = 0.818;
constexpr double kElementLoadCycles = 1.26;
constexpr double kShallowElementLoadCost = 3.86;
constexpr double kStoreCycles = 3.95;
constexpr double kShallowStoreCost = 0.121;
constexpr double kSimtStoreCost = 1.33;
constexpr double kDmmaStoreCost = 0.572;
constexpr double kRegisterStoreCost = 0.912;
constexpr double kUnalignedStoreCost = 2.06;
constexpr double kShallowUnalignedStoreCost = 2.92;
constexpr double kScatterCost = 4;
constexpr double kAddedByC = 8.64;

// Of packed and streaming kernels.
constexpr double kCopyCycles = 6.16;
constexpr double kVectorsToStartRun = 18.4;
constexpr double kUnitCycles = 22;
constexpr double kAccessCycles = 1.67;     // of shared memory
constexpr double kAddedByOddRows = 0.839;  // to the staging of a pair of sums
constexpr double kAddedByPackedC = 9.37;
constexpr double kFinishCycles = 47.2;

}  // namespace cutlass_ops::cost
