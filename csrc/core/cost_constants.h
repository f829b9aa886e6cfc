// The prices of the cost model, fitted to Hopper's times. See docs/tuning.md.
#pragma once

namespace cutlass_ops::cost {

// Launches, in microseconds. A kernel that fills the GPU leaves the next no room to set itself up.
constexpr double kWgmmaStart = 1.8;
constexpr double kFullStart = 1.27;
constexpr double kWgmmaFullStart = 0.178;
constexpr double kDirectFullStart = 0.377;
constexpr double kBlockStart = 0.00141;  // the GPU starts one block at a time
constexpr double kRepackStart = 4.05;
constexpr double kPointwiseStart = 2;  // of one of torch's, which does not overlap the product
constexpr double kReduceStart = 1.09;
constexpr double kReduceLevel = 0.0815;  // for each doubling of the slices

// Memory. A cost is relative to that of the plain case.
constexpr double kLatencyCycles = 1090;
constexpr double kL2BytesPerCycle = 38.9;      // for each SM, with all of them reading
constexpr double kAddedByStraddling = 0.0942;  // cache lines, and as much again for sectors
constexpr double kShortRunBytes = 13;          // as if added to each run that is read from DRAM
constexpr double kShortColumnRunBytes = 2.99;
constexpr double kAddedByUnalignedResult = 1.02;
constexpr double kShortWrittenRunBytes = 4.81;
constexpr double kAddedByTransposing = 1.06;
constexpr double kSavedByCachedCopy = 0.579;  // of its two trips through DRAM
constexpr double kAddedBySwapping = 0.0129;
constexpr double kReduceScatterCost = 11.7;

// The main loop of wgmma kernels, in cycles for one step of K.
constexpr double kWgmmaCost = 1.01;
constexpr double kPingpongStepCycles = 10.1;
constexpr double kCooperativeStepCycles = 16.4;
constexpr double kRegisterFedStepCycles = 219;
constexpr double kSharedByteCycles = 0.00461;
constexpr double kReadOfACost = 1.37;  // over that of b
constexpr double kWrittenByteCycles = 0.00498;
constexpr double kAddedByLockstep = 0.00381;  // for each block that shares an operand
constexpr double kTurnCycles = 175;           // for each tile of a ping-pong kernel

// Their loads.
constexpr double kTmaRowCycles = 1.58;
constexpr double kAddedOutside = 3.49;  // to a row of a box that TMA fills with zeros
constexpr double kAddedPastK = 1.22;
constexpr double kArrivingRowCycles = 0.739;
constexpr double kShortRowCost = 0.549;
constexpr double kColumnLoadCost = 0.885;      // of an operand whose rows run along M or N
constexpr double kMergedByNeighbour = 0.0981;  // of the requests to L2
constexpr double kQueueCycles = 0.114;
constexpr double kLoaderStepCycles = 151;
constexpr double kTmaBoxCycles = 18;
constexpr double kSignalCycles = 11;  // to each block that shares an operand
constexpr double kStageCycles = 795;  // from freeing a stage until it is full again
constexpr double kMissCycles = 1200;
constexpr double kSignalledStageCycles = 183;
constexpr double kWgmmaDramCost = 0.886;
constexpr double kAddedByCrowding = 0.122;
constexpr double kTmaL2BytesPerCycle = 34.2;

// Their start, in microseconds and steps, and their end, in cycles.
constexpr double kClusterStart = 0.134;
constexpr double kDrawnStart = 0.128;
constexpr double kDrawCycles = 1900;  // from one ticket to the next
constexpr double kFirstStepCost = 0.325;
constexpr double kJoinCycles = 712;
constexpr double kJoinedSumCycles = 0.34;
constexpr double kTwoWayCost = 0.57;  // where each of two blocks finishes half of the tile
constexpr double kFourSlicesCost = 2.1;
constexpr double kStreamKCycles = 11300;
constexpr double kShareCycles = 11500;

// Their energy, as an SM's cycles at the power limit. For DRAM, as the whole card's microseconds.
constexpr double kMathEnergy = 0.803;
constexpr double kSharedByteEnergy = 0.000551;
constexpr double kWrittenByteEnergy = 0.000957;
constexpr double kL2ByteEnergy = 0.00145;
constexpr double kDramMegabyteEnergy = 0.0363;

// Their epilogue.
constexpr double kTileCycles = 125;
constexpr double kSubtileCycles = 314;
constexpr double kCooperativeStoreCost = 0.889;
constexpr double kOverlappedStoreCost = 1.48;  // beside the main loop of the other warp group
constexpr double kDeferredCost = 0.918;  // where half of the stores wait for the next main loop
constexpr double kVectorSubtileCycles = 876;  // to move a subtile without TMA
constexpr double kPartialSubtileCost = 0.0213;
constexpr double kTransposedSubtileCost = 0.0812;
constexpr double kElementSubtileCost = 2.55;
constexpr double kVectorFetchCost = 0.461;
constexpr double kColdFetchCycles = 1080;
constexpr double kElementFetchCost = 2.47;  // of c, over that of the result
constexpr double kFewRegistersCost = 1.4;

// The other kernels, in an SM's cycles for one warp's work.
constexpr double kLoneWarpCost = 10.4;  // with no other warp to hide its stalls
constexpr double kLoneDmmaCost = 1.59;  // the same for float64 tensor cores
constexpr double kSetupCycles = 27.7;
constexpr double kDirectSetupCycles = 160;
constexpr double kDirectLoadCycles = 7.6;  // of one element of each operand
constexpr double kShuffleCycles = 186;

// Of fixed tiles: a main loop for 128 bytes of shared memory, and 32 elements in or out.
constexpr double kMmaCycles = 0.332;
constexpr double kSimtCycles = 1.03;
constexpr double kSlicedCycles = 1.03;
constexpr double kShallowCycles = 0.86;
constexpr double kElementLoadCycles = 1.3;
constexpr double kShallowElementLoadCost = 3.51;
constexpr double kStoreCycles = 4.41;
constexpr double kShallowStoreCost = 0.0975;
constexpr double kSimtStoreCost = 1.38;
constexpr double kDmmaStoreCost = 0.549;
constexpr double kRegisterStoreCost = 0.756;
constexpr double kUnalignedStoreCost = 1.84;
constexpr double kShallowUnalignedStoreCost = 2.98;
constexpr double kScatterCost = 4.04;
constexpr double kAddedByC = 7.29;

// Of packed and streaming kernels.
constexpr double kCopyCycles = 5.67;
constexpr double kVectorsToStartRun = 17.4;
constexpr double kUnitCycles = 23.5;
constexpr double kAccessCycles = 1.79;    // of shared memory
constexpr double kAddedByOddRows = 0.81;  // to the staging of a pair of sums
constexpr double kAddedByPackedC = 10.7;
constexpr double kFinishCycles = 50.4;

}  // namespace cutlass_ops::cost
