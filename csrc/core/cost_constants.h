// The prices of the cost model, fitted to Hopper's times. See docs/tuning.md.
#pragma once

namespace cutlass_ops::cost {

// Launches, in microseconds. A kernel that fills the GPU leaves the next no room to set itself up.
constexpr double kWgmmaStart = 1.64;
constexpr double kFullStart = 1.12;
constexpr double kWgmmaFullStart = 0.245;
constexpr double kDirectFullStart = 0.405;
constexpr double kBlockStart = 0.0015;  // the GPU starts one block at a time
constexpr double kRepackStart = 4;
constexpr double kPointwiseStart = 2;  // of one of torch's, which does not overlap the product
constexpr double kReduceStart = 1.01;
constexpr double kReduceLevel = 0.112;  // for each doubling of the slices

// Memory. A cost is relative to that of the plain case.
constexpr double kLatencyCycles = 1090;
constexpr double kL2BytesPerCycle = 39;       // for each SM, with all of them reading
constexpr double kAddedByStraddling = 0.107;  // cache lines, and as much again for sectors
constexpr double kShortRunBytes = 12.3;       // as if added to each run that is read from DRAM
constexpr double kShortColumnRunBytes = 3.93;
constexpr double kAddedByUnalignedResult = 1.55;
constexpr double kShortWrittenRunBytes = 7.29;
constexpr double kAddedByTransposing = 0.816;
constexpr double kSavedByCachedCopy = 0.564;  // of its two trips through DRAM
constexpr double kAddedBySwapping = 0.0085;
constexpr double kReduceScatterCost = 11.4;

// The main loop of wgmma kernels, in cycles for one step of K.
constexpr double kWgmmaCost = 1.01;
constexpr double kPingpongStepCycles = 10.5;
constexpr double kCooperativeStepCycles = 21.5;
constexpr double kRegisterFedStepCycles = 187;
constexpr double kSharedByteCycles = 0.00507;
constexpr double kReadOfACost = 1.22;  // over that of b
constexpr double kWrittenByteCycles = 0.00543;
constexpr double kAddedByLockstep = 0.00378;  // for each block that shares an operand
constexpr double kTurnCycles = 303;           // for each tile of a ping-pong kernel

// Their loads.
constexpr double kTmaRowCycles = 1.55;
constexpr double kAddedOutside = 2.7;  // to a row of a box that TMA fills with zeros
constexpr double kArrivingRowCycles = 0.745;
constexpr double kShortRowCost = 0.589;
constexpr double kColumnLoadCost = 0.916;     // of an operand whose rows run along M or N
constexpr double kMergedByNeighbour = 0.123;  // of the requests to L2
constexpr double kQueueCycles = 0.135;
constexpr double kLoaderStepCycles = 196;
constexpr double kTmaBoxCycles = 16.9;
constexpr double kSignalCycles = 8.76;  // to each block that shares an operand
constexpr double kStageCycles = 898;    // from freeing a stage until it is full again
constexpr double kMissCycles = 826;
constexpr double kSignalledStageCycles = 198;
constexpr double kWgmmaDramCost = 0.892;
constexpr double kAddedByCrowding = 0.0907;
constexpr double kTmaL2BytesPerCycle = 37;

// Their start, in microseconds and steps, and their end, in cycles.
constexpr double kClusterStart = 0.0892;
constexpr double kDrawnStart = 0.127;
constexpr double kFirstStepCost = 0.333;
constexpr double kJoinCycles = 802;
constexpr double kJoinedSumCycles = 0.298;
constexpr double kTwoWayCost = 0.721;  // where each of two blocks finishes half of the tile
constexpr double kFourSlicesCost = 2.17;
constexpr double kStreamKCycles = 11300;
constexpr double kShareCycles = 11800;

// Their energy, as an SM's cycles at the power limit. For DRAM, as the whole card's microseconds.
constexpr double kMathEnergy = 0.87;
constexpr double kSharedByteEnergy = 0.000571;
constexpr double kWrittenByteEnergy = 0.00107;
constexpr double kL2ByteEnergy = 0.00165;
constexpr double kDramMegabyteEnergy = 0.0372;

// Their epilogue.
constexpr double kTileCycles = 208;
constexpr double kSubtileCycles = 395;
constexpr double kCooperativeStoreCost = 0.739;
constexpr double kOverlappedStoreCost = 1.25;  // beside the main loop of the other warp group
constexpr double kDeferredCost = 0.863;  // where half of the stores wait for the next main loop
constexpr double kVectorSubtileCycles = 1320;  // to move a subtile without TMA
constexpr double kPartialSubtileCost = 0.0196;
constexpr double kTransposedSubtileCost = 0.0681;
constexpr double kElementSubtileCost = 2.74;
constexpr double kVectorFetchCost = 0.613;
constexpr double kColdFetchCycles = 1150;
constexpr double kElementFetchCost = 2.49;  // of c, over that of the result
constexpr double kFewRegistersCost = 1.12;

// The other kernels, in an SM's cycles for one warp's work.
constexpr double kLoneWarpCost = 9.03;  // with no other warp to hide its stalls
constexpr double kLoneDmmaCost = 1.59;  // the same for float64 tensor cores
constexpr double kSetupCycles = 29.9;
constexpr double kDirectSetupCycles = 177;
constexpr double kShuffleCycles = 192;

// Of fixed tiles: a main loop for 128 bytes of shared memory, and 32 elements in or out.
constexpr double kMmaCycles = 0.292;
constexpr double kSimtCycles = 1.03;
constexpr double kSlicedCycles = 1.03;
constexpr double kShallowCycles = 1.08;
constexpr double kElementLoadCycles = 1.17;
constexpr double kShallowElementLoadCost = 3.16;
constexpr double kStoreCycles = 3.59;
constexpr double kShallowStoreCost = 0.107;
constexpr double kSimtStoreCost = 1.34;
constexpr double kDmmaStoreCost = 0.69;
constexpr double kRegisterStoreCost = 0.732;
constexpr double kUnalignedStoreCost = 1.93;
constexpr double kShallowUnalignedStoreCost = 3.26;
constexpr double kScatterCost = 3.91;
constexpr double kAddedByC = 7.15;

// Of packed and streaming kernels.
constexpr double kCopyCycles = 6.29;
constexpr double kVectorsToStartRun = 20;
constexpr double kUnitCycles = 25.2;
constexpr double kAccessCycles = 1.8;      // of shared memory
constexpr double kAddedByOddRows = 0.915;  // to the staging of a pair of sums
constexpr double kAddedByPackedC = 10.1;
constexpr double kFinishCycles = 53.1;

}  // namespace cutlass_ops::cost
