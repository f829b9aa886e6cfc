// The prices of the cost model, fitted to Hopper's times. See docs/tuning.md.
#pragma once

namespace cutlass_ops::cost {

// Launches, in microseconds. A kernel that fills the GPU leaves the next no room to set itself up.
constexpr double kWgmmaStart = 1.46;
constexpr double kFullStart = 1.19;
constexpr double kWgmmaFullStart = 0.255;
constexpr double kDirectFullStart = 0.373;
constexpr double kBlockStart = 0.00107;  // the GPU starts one block at a time
constexpr double kRepackStart = 3.66;
constexpr double kPointwiseStart = 2;  // of one of torch's, which does not overlap the product
constexpr double kReduceStart = 1.48;
constexpr double kReduceLevel = 0.103;  // for each doubling of the slices

// Memory. A cost is relative to that of the plain case.
constexpr double kLatencyCycles = 1090;
constexpr double kL2BytesPerCycle = 46.7;     // for each SM, with all of them reading
constexpr double kAddedByStraddling = 0.136;  // cache lines, and as much again for sectors
constexpr double kShortRunBytes = 8.01;       // as if added to each run that is read from DRAM
constexpr double kShortColumnRunBytes = 3.34;
constexpr double kAddedByUnalignedResult = 1.3;
constexpr double kShortWrittenRunBytes = 6.54;
constexpr double kAddedByTransposing = 0.68;
constexpr double kSavedByCachedCopy = 0.52;  // of its two trips through DRAM
constexpr double kAddedBySwapping = 0.00811;
constexpr double kReduceScatterCost = 9.57;
constexpr double kUnalignedMirrorBytes = 14;  // as if added to each element of the result

// The main loop of wgmma kernels, in cycles for one step of K.
constexpr double kWgmmaCost = 0.992;
constexpr double kPingpongStepCycles = 9.47;
constexpr double kCooperativeStepCycles = 18.5;
constexpr double kRegisterFedStepCycles = 197;
constexpr double kSharedByteCycles = 0.00445;
constexpr double kReadOfACost = 1.55;  // over that of b
constexpr double kWrittenByteCycles = 0.00391;
constexpr double kAddedByLockstep = 0.00363;  // for each block that shares an operand
constexpr double kTurnCycles = 238;           // for each tile of a ping-pong kernel

// Their loads.
constexpr double kTmaRowCycles = 1.77;
constexpr double kAddedOutside = 2.95;  // to a row of a box that TMA fills with zeros
constexpr double kAddedPastK = 1.18;
constexpr double kArrivingRowCycles = 0.762;
constexpr double kShortRowCost = 0.592;
constexpr double kColumnLoadCost = 0.923;  // of an operand whose rows run along M or N
constexpr double kNeighbours = 48.2;  // so many SMs have their requests for a cache line merged
constexpr double kMergedByNeighbour = 0.098;  // of the requests to L2
constexpr double kQueueCycles = 0.102;
constexpr double kLoaderStepCycles = 163;
constexpr double kTmaBoxCycles = 20.1;
constexpr double kSignalCycles = 7.43;  // to each block that shares an operand
constexpr double kStageCycles = 1380;   // from freeing a stage until it is full again
constexpr double kMissCycles = 995;
constexpr double kSignalledStageCycles = 206;
constexpr double kWgmmaDramCost = 0.886;
constexpr double kAddedByCrowding = 0.0943;
constexpr double kAddedByIdleSms = 0.359;  // if all were: each has only so many loads in flight
constexpr double kTmaL2BytesPerCycle = 37.4;

// Their start, in microseconds and steps, and their end, in cycles.
constexpr double kClusterStart = 0.0629;
constexpr double kDrawnStart = 0.128;
constexpr double kDrawCycles = 1870;  // from one ticket to the next
constexpr double kFirstStepCost = 0.31;
constexpr double kJoinCycles = 526;
constexpr double kJoinedSumCycles = 0.387;
constexpr double kTwoWayCost = 0.534;  // where each of two blocks finishes half of the tile
constexpr double kFourSlicesCost = 1.84;
constexpr double kStreamKCycles = 11100;
constexpr double kShareCycles = 11000;

// Their energy, as an SM's cycles at the power limit. For DRAM, as the whole card's microseconds.
constexpr double kMathEnergy = 0.872;
constexpr double kSharedByteEnergy = 0.000544;
constexpr double kWrittenByteEnergy = 0.000974;
constexpr double kL2ByteEnergy = 0.00142;
constexpr double kDramMegabyteEnergy = 0.0338;

// Their epilogue.
constexpr double kTileCycles = 193;
constexpr double kSubtileCycles = 405;
constexpr double kSavedByIdleWarps = 0.349;  // whose rows lie past the matrix
constexpr double kCooperativeStoreCost = 0.681;
constexpr double kOverlappedStoreCost = 1.16;  // beside the main loop of the other warp group
constexpr double kDeferredCost = 0.863;  // where half of the stores wait for the next main loop
constexpr double kVectorSubtileCycles = 1340;  // to move a subtile without TMA
constexpr double kPartialSubtileCost = 0.0227;
constexpr double kTransposedSubtileCost = 0.0745;
constexpr double kElementSubtileCost = 2.26;
constexpr double kVectorFetchCost = 0.996;
constexpr double kColdFetchCycles = 869;
constexpr double kElementFetchCost = 2.4;  // of c, over that of the result
constexpr double kFewRegistersCost = 1.28;

// The other kernels, in an SM's cycles for one warp's work.
constexpr double kLoneWarpCost = 9.52;  // with no other warp to hide its stalls
constexpr double kLoneDmmaCost = 0.7;   // the same for float64 tensor cores
constexpr double kSetupCycles = 24.4;
constexpr double kDirectSetupCycles = 112;
constexpr double kDirectLoadCycles = 8.11;  // of one element of each operand
constexpr double kShuffleCycles = 117;

// Of fixed tiles: a main loop for 128 bytes of shared memory, and 32 elements in or out.
constexpr double kMmaCycles = 0.353;
constexpr double kFloat64DmmaCycles = 0.158;
constexpr double kSimtCycles = 0.987;
constexpr double kSlicedCycles = 0.932;
constexpr double kShallowCycles = 0.617;
constexpr double kElementLoadCycles = 0.809;
constexpr double kShallowElementLoadCost = 2.36;
constexpr double kShallowTrips = 1.15;       // beside those of its steps
constexpr double kShallowEdgeCycles = 52.1;  // for each warp of a tile that checks its bounds
constexpr double kElementTripCost = 0.393;   // over a trip of vectors
constexpr double kStoreCycles = 4.5;
constexpr double kShallowStoreCost = 0.132;
constexpr double kSimtStoreCost = 1.33;
constexpr double kDmmaStoreCost = 0.592;
constexpr double kRegisterStoreCost = 1.09;
constexpr double kUnalignedStoreCost = 2;
constexpr double kShallowUnalignedStoreCost = 2.67;
constexpr double kScatterCost = 2.99;
constexpr double kShallowScatterCost = 7.2;
constexpr double kShallowScatterBytes = 4.06;  // of L2's, for each element
constexpr double kAddedByC = 7.62;

// Of packed and streaming kernels.
constexpr double kCopyCycles = 5.69;
constexpr double kVectorsToStartRun = 14.4;
constexpr double kVectorsToEndUnalignedRun = 23.6;  // of the result
constexpr double kPackedTrips = 3.03;
constexpr double kPackedDramCost = 1.07;
constexpr double kAddedByPackedUnalignedResult = 0.541;
constexpr double kUnitCycles = 27.9;
constexpr double kAccessCycles = 1.69;      // of shared memory
constexpr double kAddedByConflict = 0.209;  // for each further turn that a bank takes
constexpr double kAddedByOddRows = 0.74;    // to the staging of a pair of sums
constexpr double kAddedByPackedC = 13.5;
constexpr double kFinishCycles = 49.1;

}  // namespace cutlass_ops::cost
