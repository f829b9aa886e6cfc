// The prices of the cost model, fitted to Hopper's times. See docs/tuning.md.
#pragma once

namespace cutlass_ops::cost {

// Launches, in microseconds. A kernel that fills the GPU leaves the next no room to set itself up.
constexpr double kWgmmaStart = 1.53;
constexpr double kFullStart = 1.22;
constexpr double kWgmmaFullStart = 0.243;
constexpr double kDirectFullStart = 0.387;
constexpr double kBlockStart = 0.00112;  // the GPU starts one block at a time
constexpr double kRepackStart = 4.16;
constexpr double kPointwiseStart = 2;  // of one of torch's, which does not overlap the product
constexpr double kReduceStart = 1.39;
constexpr double kReduceLevel = 0.103;  // for each doubling of the slices

// Memory. A cost is relative to that of the plain case.
constexpr double kLatencyCycles = 1030;
constexpr double kL2BytesPerCycle = 47.6;       // for each SM, with all of them reading
constexpr double kAddedByStraddling = 0.128;  // cache lines, and as much again for sectors
constexpr double kShortRunBytes = 9.17;       // as if added to each run that is read from DRAM
constexpr double kShortColumnRunBytes = 3.54;
constexpr double kAddedByUnalignedResult = 1.13;
constexpr double kShortWrittenRunBytes = 6.64;
constexpr double kAddedByTransposing = 0.709;
constexpr double kSavedByCachedCopy = 0.544;  // of its two trips through DRAM
constexpr double kAddedBySwapping = 0.00801;
constexpr double kReduceScatterCost = 9.62;
constexpr double kUnalignedMirrorBytes = 14;  // as if added to each element of the result

// The main loop of wgmma kernels, in cycles for one step of K.
constexpr double kWgmmaCost = 0.988;
constexpr double kPingpongStepCycles = 9.6;
constexpr double kCooperativeStepCycles = 19.7;
constexpr double kRegisterFedStepCycles = 195;
constexpr double kSharedByteCycles = 0.00449;
constexpr double kReadOfACost = 1.46;  // over that of b
constexpr double kWrittenByteCycles = 0.00418;
constexpr double kAddedByLockstep = 0.00364;  // for each block that shares an operand
constexpr double kTurnCycles = 246;           // for each tile of a ping-pong kernel

// Their loads.
constexpr double kTmaRowCycles = 1.78;
constexpr double kAddedOutside = 2.89;  // to a row of a box that TMA fills with zeros
constexpr double kAddedPastK = 1.19;
constexpr double kArrivingRowCycles = 0.745;
constexpr double kShortRowCost = 0.594;
constexpr double kColumnLoadCost = 0.914;  // of an operand whose rows run along M or N
constexpr double kNeighbours = 46.2;  // so many SMs have their requests for a cache line merged
constexpr double kMergedByNeighbour = 0.105;  // of the requests to L2
constexpr double kQueueCycles = 0.0995;
constexpr double kLoaderStepCycles = 161;
constexpr double kTmaBoxCycles = 18.8;
constexpr double kSignalCycles = 7.8;  // to each block that shares an operand
constexpr double kStageCycles = 1270;   // from freeing a stage until it is full again
constexpr double kMissCycles = 955;
constexpr double kSignalledStageCycles = 206;
constexpr double kWgmmaDramCost = 0.882;
constexpr double kAddedByCrowding = 0.0951;
constexpr double kAddedByIdleSms = 0.334;  // if all were: each has only so many loads in flight
constexpr double kTmaL2BytesPerCycle = 37.2;

// Their start, in microseconds and steps, and their end, in cycles.
constexpr double kClusterStart = 0.0703;
constexpr double kDrawnStart = 0.127;
constexpr double kDrawCycles = 1870;  // from one ticket to the next
constexpr double kFirstStepCost = 0.322;
constexpr double kJoinCycles = 555;
constexpr double kJoinedSumCycles = 0.349;
constexpr double kTwoWayCost = 0.543;  // where each of two blocks finishes half of the tile
constexpr double kFourSlicesCost = 1.89;
constexpr double kStreamKCycles = 11100;
constexpr double kShareCycles = 11200;

// Their energy, as an SM's cycles at the power limit. For DRAM, as the whole card's microseconds.
constexpr double kMathEnergy = 0.871;
constexpr double kSharedByteEnergy = 0.000552;
constexpr double kWrittenByteEnergy = 0.000992;
constexpr double kL2ByteEnergy = 0.00148;
constexpr double kDramMegabyteEnergy = 0.0348;

// Their epilogue.
constexpr double kTileCycles = 187;
constexpr double kSubtileCycles = 425;
constexpr double kSavedByIdleWarps = 0.379;  // whose rows lie past the matrix
constexpr double kCooperativeStoreCost = 0.673;
constexpr double kOverlappedStoreCost = 1.14;  // beside the main loop of the other warp group
constexpr double kDeferredCost = 0.861;  // where half of the stores wait for the next main loop
constexpr double kVectorSubtileCycles = 1400;  // to move a subtile without TMA
constexpr double kPartialSubtileCost = 0.0213;
constexpr double kTransposedSubtileCost = 0.0737;
constexpr double kElementSubtileCost = 2.37;
constexpr double kVectorFetchCost = 0.87;
constexpr double kColdFetchCycles = 946;
constexpr double kElementFetchCost = 2.42;  // of c, over that of the result
constexpr double kFewRegistersCost = 1.32;

// The other kernels, in an SM's cycles for one warp's work.
constexpr double kLoneWarpCost = 10.3;   // with no other warp to hide its stalls
constexpr double kLoneDmmaCost = 0.747;  // the same for float64 tensor cores
constexpr double kSetupCycles = 23.6;
constexpr double kDirectSetupCycles = 107;
constexpr double kDirectLoadCycles = 8.49;  // of one element of each operand
constexpr double kShuffleCycles = 151;

// Of fixed tiles: a main loop for 128 bytes of shared memory, and 32 elements in or out.
constexpr double kMmaCycles = 0.35;
constexpr double kFloat64DmmaCycles = 0.176;
constexpr double kSimtCycles = 0.996;
constexpr double kSlicedCycles = 0.95;
constexpr double kShallowCycles = 0.744;
constexpr double kElementLoadCycles = 1.02;
constexpr double kShallowElementLoadCost = 3.05;
constexpr double kElementTripCost = 0.539;  // over a trip of vectors
constexpr double kStoreCycles = 4.22;
constexpr double kShallowStoreCost = 0.122;
constexpr double kSimtStoreCost = 1.33;
constexpr double kDmmaStoreCost = 0.579;
constexpr double kRegisterStoreCost = 0.954;
constexpr double kUnalignedStoreCost = 2.19;
constexpr double kShallowUnalignedStoreCost = 2.56;
constexpr double kScatterCost = 3.67;
constexpr double kShallowScatterCost = 6.94;
constexpr double kShallowScatterBytes = 4.07;  // of L2's, for each element
constexpr double kAddedByC = 9.36;

// Of packed and streaming kernels.
constexpr double kCopyCycles = 6.11;
constexpr double kVectorsToStartRun = 17.4;
constexpr double kUnitCycles = 23.5;
constexpr double kAccessCycles = 1.93;     // of shared memory
constexpr double kAddedByOddRows = 0.903;  // to the staging of a pair of sums
constexpr double kAddedByPackedC = 10.3;
constexpr double kFinishCycles = 45.9;

}  // namespace cutlass_ops::cost
