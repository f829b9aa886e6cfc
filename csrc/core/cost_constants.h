// The prices of the cost model, fitted to Hopper's times. See docs/tuning.md.
#pragma once

namespace cutlass_ops::cost {

// Launches, in microseconds. A kernel that fills the GPU leaves the next no room to set itself up.
constexpr double kWgmmaStart = 1.65;
constexpr double kFullStart = 1.23;
constexpr double kWgmmaFullStart = 0.219;
constexpr double kDirectFullStart = 0.384;
constexpr double kBlockStart = 0.0014;  // the GPU starts one block at a time
constexpr double kRepackStart = 4.07;
constexpr double kPointwiseStart = 2;  // of one of torch's, which does not overlap the product
constexpr double kReduceStart = 1.06;
constexpr double kReduceLevel = 0.107;  // for each doubling of the slices

// Memory. A cost is relative to that of the plain case.
constexpr double kLatencyCycles = 1110;
constexpr double kL2BytesPerCycle = 39.2;     // for each SM, with all of them reading
constexpr double kAddedByStraddling = 0.106;  // cache lines, and as much again for sectors
constexpr double kShortRunBytes = 12.5;       // as if added to each run that is read from DRAM
constexpr double kShortColumnRunBytes = 3.84;
constexpr double kAddedByUnalignedResult = 1.18;
constexpr double kShortWrittenRunBytes = 6.99;
constexpr double kAddedByTransposing = 0.803;
constexpr double kSavedByCachedCopy = 0.573;  // of its two trips through DRAM
constexpr double kAddedBySwapping = 0.00896;
constexpr double kReduceScatterCost = 11.5;
constexpr double kUnalignedMirrorBytes = 14;  // as if added to each element of the result

// The main loop of wgmma kernels, in cycles for one step of K.
constexpr double kWgmmaCost = 0.991;
constexpr double kPingpongStepCycles = 10.2;
constexpr double kCooperativeStepCycles = 22.1;
constexpr double kRegisterFedStepCycles = 189;
constexpr double kSharedByteCycles = 0.00486;
constexpr double kReadOfACost = 1.21;  // over that of b
constexpr double kWrittenByteCycles = 0.00538;
constexpr double kAddedByLockstep = 0.00372;  // for each block that shares an operand
constexpr double kTurnCycles = 276;           // for each tile of a ping-pong kernel

// Their loads.
constexpr double kTmaRowCycles = 1.69;
constexpr double kAddedOutside = 2.87;  // to a row of a box that TMA fills with zeros
constexpr double kAddedPastK = 1.25;
constexpr double kArrivingRowCycles = 0.751;
constexpr double kShortRowCost = 0.587;
constexpr double kColumnLoadCost = 0.903;     // of an operand whose rows run along M or N
constexpr double kMergedByNeighbour = 0.117;  // of the requests to L2
constexpr double kQueueCycles = 0.124;
constexpr double kLoaderStepCycles = 172;
constexpr double kTmaBoxCycles = 16.7;
constexpr double kSignalCycles = 9.05;  // to each block that shares an operand
constexpr double kStageCycles = 888;    // from freeing a stage until it is full again
constexpr double kMissCycles = 836;
constexpr double kSignalledStageCycles = 198;
constexpr double kWgmmaDramCost = 0.892;
constexpr double kAddedByCrowding = 0.0953;
constexpr double kTmaL2BytesPerCycle = 34.9;

// Their start, in microseconds and steps, and their end, in cycles.
constexpr double kClusterStart = 0.0907;
constexpr double kDrawnStart = 0.122;
constexpr double kDrawCycles = 1960;  // from one ticket to the next
constexpr double kFirstStepCost = 0.331;
constexpr double kJoinCycles = 803;
constexpr double kJoinedSumCycles = 0.313;
constexpr double kTwoWayCost = 0.683;  // where each of two blocks finishes half of the tile
constexpr double kFourSlicesCost = 2.15;
constexpr double kStreamKCycles = 11300;
constexpr double kShareCycles = 11800;

// Their energy, as an SM's cycles at the power limit. For DRAM, as the whole card's microseconds.
constexpr double kMathEnergy = 0.852;
constexpr double kSharedByteEnergy = 0.000567;
constexpr double kWrittenByteEnergy = 0.00105;
constexpr double kL2ByteEnergy = 0.00162;
constexpr double kDramMegabyteEnergy = 0.0371;

// Their epilogue.
constexpr double kTileCycles = 198;
constexpr double kSubtileCycles = 352;
constexpr double kSavedByIdleWarps = 0.354;  // whose rows lie past the matrix
constexpr double kCooperativeStoreCost = 0.832;
constexpr double kOverlappedStoreCost = 1.25;  // beside the main loop of the other warp group
constexpr double kDeferredCost = 0.885;  // where half of the stores wait for the next main loop
constexpr double kVectorSubtileCycles = 1140;  // to move a subtile without TMA
constexpr double kPartialSubtileCost = 0.0197;
constexpr double kTransposedSubtileCost = 0.0723;
constexpr double kElementSubtileCost = 2.6;
constexpr double kVectorFetchCost = 0.586;
constexpr double kColdFetchCycles = 1150;
constexpr double kElementFetchCost = 2.48;  // of c, over that of the result
constexpr double kFewRegistersCost = 1.25;

// The other kernels, in an SM's cycles for one warp's work.
constexpr double kLoneWarpCost = 10.7;  // with no other warp to hide its stalls
constexpr double kLoneDmmaCost = 1.58;  // the same for float64 tensor cores
constexpr double kSetupCycles = 28.1;
constexpr double kDirectSetupCycles = 158;
constexpr double kDirectLoadCycles = 8.56;  // of one element of each operand
constexpr double kShuffleCycles = 187;

// Of fixed tiles: a main loop for 128 bytes of shared memory, and 32 elements in or out.
constexpr double kMmaCycles = 0.34;
constexpr double kDmmaCycles = 0.1;
constexpr double kSimtCycles = 1.03;
constexpr double kSlicedCycles = 1.02;
constexpr double kShallowCycles = 0.947;
constexpr double kElementLoadCycles = 1.3;
constexpr double kShallowElementLoadCost = 3.57;
constexpr double kStoreCycles = 4.41;
constexpr double kShallowStoreCost = 0.104;
constexpr double kSimtStoreCost = 1.35;
constexpr double kDmmaStoreCost = 0.566;
constexpr double kRegisterStoreCost = 0.752;
constexpr double kUnalignedStoreCost = 1.93;
constexpr double kShallowUnalignedStoreCost = 3.01;
constexpr double kScatterCost = 4.14;
constexpr double kAddedByC = 7.22;

// Of packed and streaming kernels.
constexpr double kCopyCycles = 6.14;
constexpr double kVectorsToStartRun = 18.8;
constexpr double kUnitCycles = 24.2;
constexpr double kAccessCycles = 1.84;     // of shared memory
constexpr double kAddedByOddRows = 0.896;  // to the staging of a pair of sums
constexpr double kAddedByPackedC = 10.3;
constexpr double kFinishCycles = 52.4;

}  // namespace cutlass_ops::cost
