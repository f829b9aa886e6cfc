// The prices of the cost model, fitted to Hopper's times. See docs/tuning.md.
#pragma once

namespace cutlass_ops::cost {

// Launches, in microseconds. A kernel that fills the GPU leaves the next no room to set itself up.
constexpr double kWgmmaStart = 1.26;
constexpr double kFullStart = 1.35;
constexpr double kWgmmaFullStart = 0.231;
constexpr double kDirectFullStart = 0.53;
constexpr double kRepackStart = 4.12;
constexpr double kPointwiseStart = 2;  // of one of torch's, which does not overlap the product
constexpr double kReduceStart = 1.08;
constexpr double kReduceLevel = 0.15;  // for each doubling of the slices

// Memory. A cost is relative to that of the plain case.
constexpr double kLatencyCycles = 1040;
constexpr double kL2BytesPerCycle = 42.6;     // for each SM, with all of them reading
constexpr double kAddedByStraddling = 0.167;  // cache lines, and as much again for sectors
constexpr double kAddedByTransposing = 0.536;
constexpr double kSavedByCachedCopy = 0.946;  // of its two trips through DRAM
constexpr double kAddedBySwapping = 0.0124;
constexpr double kReduceScatterCost = 14.5;

// The main loop of wgmma kernels, in cycles for one step of K.
constexpr double kWgmmaCost = 0.972;
constexpr double kPingpongStepCycles = 10.1;
constexpr double kCooperativeStepCycles = 37.9;
constexpr double kRegisterFedStepCycles = 201;
constexpr double kSharedByteCycles = 0.00389;
constexpr double kReadOfACost = 1.51;  // over that of b
constexpr double kWrittenByteCycles = 0.00718;
constexpr double kAddedByLockstep = 0.004;  // for each block that shares an operand
constexpr double kTurnCycles = 110;         // for each tile of a ping-pong kernel

// Their loads.
constexpr double kTmaRowCycles = 1.14;
constexpr double kAddedOutside = 1.72;  // to a row of a box that TMA fills with zeros
constexpr double kArrivingRowCycles = 1.06;
constexpr double kShortRowCost = 0.872;
constexpr double kColumnLoadCost = 0.863;     // of an operand whose rows run along M or N
constexpr double kMergedByNeighbour = 0.227;  // of the requests to L2
constexpr double kQueueCycles = 0.0976;
constexpr double kLoaderStepCycles = 150;
constexpr double kTmaBoxCycles = 50;
constexpr double kSignalCycles = 18;   // to each block that shares an operand
constexpr double kStageCycles = 1080;  // from freeing a stage until it is full again
constexpr double kMissCycles = 602;
constexpr double kSignalledStageCycles = 219;
constexpr double kWgmmaDramCost = 0.87;
constexpr double kShortRunBytes = 6;  // as if added to each run that is read from DRAM
constexpr double kShortColumnRunBytes = 6;
constexpr double kAddedByUnalignedResult = 0.5;
constexpr double kAddedByCrowding = 0.0614;
constexpr double kWgmmaL2Cost = 1.25;

// Their start, in microseconds and steps, and their end, in cycles.
constexpr double kClusterStart = 0.0474;
constexpr double kDrawnStart = 0.122;
constexpr double kFirstStepCost = 0.306;
constexpr double kJoinCycles = 902;
constexpr double kJoinedSumCycles = 0.253;
constexpr double kTwoWayCost = 0.559;  // where each of two blocks finishes half of the tile
constexpr double kFourSlicesCost = 3.3;
constexpr double kStreamKCycles = 10300;
constexpr double kShareCycles = 9930;

// Their energy, as an SM's cycles at the power limit. For DRAM, as the whole card's microseconds.
constexpr double kMathEnergy = 0.843;
constexpr double kSharedByteEnergy = 0.000597;
constexpr double kWrittenByteEnergy = 0.00112;
constexpr double kL2ByteEnergy = 0.00355;
constexpr double kDramMegabyteEnergy = 0.0617;

// Their epilogue.
constexpr double kTileCycles = 1040;
constexpr double kSubtileCycles = 327;
constexpr double kCooperativeStoreCost = 0.831;
constexpr double kOverlappedStoreCost = 1.1;  // beside the main loop of the other warp group
constexpr double kDeferredCost = 0.823;  // where half of the stores wait for the next main loop
constexpr double kVectorSubtileCycles = 803;  // to move a subtile without TMA
constexpr double kPartialSubtileCost = 0.08;
constexpr double kTransposedSubtileCost = 0.08;
constexpr double kElementSubtileCost = 3;
constexpr double kVectorFetchCost = 1;
constexpr double kElementFetchCost = 2.69;  // of c, over that of the result
constexpr double kFewRegistersCost = 1.94;

// The other kernels, in an SM's cycles for one warp's work.
constexpr double kLoneWarpCost = 10.1;  // with no other warp to hide its stalls
constexpr double kLoneDmmaCost = 1.77;  // the same for float64 tensor cores
constexpr double kSetupCycles = 33.9;
constexpr double kDirectSetupCycles = 145;
constexpr double kShuffleCycles = 247;

// Of fixed tiles: a main loop for 128 bytes of shared memory, and 32 elements in or out.
constexpr double kMmaCycles = 0.354;
constexpr double kSimtCycles = 1.01;
constexpr double kSlicedCycles = 1.01;
constexpr double kShallowCycles = 1.17;
constexpr double kElementLoadCycles = 1.07;
constexpr double kShallowElementLoadCost = 3.09;
constexpr double kStoreCycles = 3.99;
constexpr double kShallowStoreCost = 0.117;
constexpr double kSimtStoreCost = 1.2;
constexpr double kDmmaStoreCost = 0.714;
constexpr double kRegisterStoreCost = 0.696;
constexpr double kScatterCost = 4.9;
constexpr double kAddedByC = 5.89;

// Of packed and streaming kernels.
constexpr double kCopyCycles = 5.35;
constexpr double kVectorsToStartRun = 18.3;
constexpr double kUnitCycles = 29.2;
constexpr double kAccessCycles = 1.7;  // of shared memory
constexpr double kAddedByPackedC = 12;
constexpr double kFinishCycles = 44.2;

}  // namespace cutlass_ops::cost
