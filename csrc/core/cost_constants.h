// The prices of the cost model, fitted to Hopper's times. See docs/tuning.md.
#pragma once

namespace cutlass_ops::cost {

// Launches, in microseconds. A kernel that fills the GPU leaves the next no room to set itself up.
constexpr double kWgmmaStart = 1.41;
constexpr double kFullStart = 1.28;
constexpr double kWgmmaFullStart = 0.253;
constexpr double kDirectFullStart = 0.391;
constexpr double kBlockStart = 0.00102;  // the GPU starts one block at a time
constexpr double kRepackStart = 3.75;
constexpr double kPointwiseStart = 2;  // of one of torch's, which does not overlap the product
constexpr double kReduceStart = 1.48;
constexpr double kReduceLevel = 0.102;  // for each doubling of the slices

// Memory. A cost is relative to that of the plain case.
constexpr double kLatencyCycles = 1000;
constexpr double kL2BytesPerCycle = 46.7;     // for each SM, with all of them reading
constexpr double kAddedByStraddling = 0.137;  // cache lines, and as much again for sectors
constexpr double kShortRunBytes = 7.57;       // as if added to each run that is read from DRAM
constexpr double kShortColumnRunBytes = 3.25;
constexpr double kAddedByUnalignedResult = 1.19;
constexpr double kShortWrittenRunBytes = 6.51;
constexpr double kAddedByTransposing = 0.638;
constexpr double kSavedByCachedCopy = 0.513;  // of its two trips through DRAM
constexpr double kAddedBySwapping = 0.00793;
constexpr double kReduceScatterCost = 9.53;
constexpr double kUnalignedMirrorBytes = 14;  // as if added to each element of the result

// The main loop of wgmma kernels, in cycles for one step of K.
constexpr double kWgmmaCost = 0.995;
constexpr double kPingpongStepCycles = 9.47;
constexpr double kCooperativeStepCycles = 17.9;
constexpr double kRegisterFedStepCycles = 198;
constexpr double kSharedByteCycles = 0.00442;
constexpr double kReadOfACost = 1.59;  // over that of b
constexpr double kWrittenByteCycles = 0.00382;
constexpr double kAddedByLockstep = 0.00363;  // for each block that shares an operand
constexpr double kTurnCycles = 236;           // for each tile of a ping-pong kernel

// Their loads.
constexpr double kTmaRowCycles = 1.77;
constexpr double kAddedOutside = 2.98;  // to a row of a box that TMA fills with zeros
constexpr double kAddedPastK = 1.18;
constexpr double kArrivingRowCycles = 0.775;
constexpr double kShortRowCost = 0.59;
constexpr double kColumnLoadCost = 0.921;  // of an operand whose rows run along M or N
constexpr double kNeighbours = 49;  // so many SMs have their requests for a cache line merged
constexpr double kMergedByNeighbour = 0.0951;  // of the requests to L2
constexpr double kQueueCycles = 0.102;
constexpr double kLoaderStepCycles = 164;
constexpr double kTmaBoxCycles = 20.8;
constexpr double kSignalCycles = 7.27;  // to each block that shares an operand
constexpr double kStageCycles = 1410;   // from freeing a stage until it is full again
constexpr double kMissCycles = 989;
constexpr double kSignalledStageCycles = 205;
constexpr double kWgmmaDramCost = 0.904;
constexpr double kAddedByCrowding = 0.095;
constexpr double kAddedByIdleSms = 0.366;  // if all were: each has only so many loads in flight
constexpr double kTmaL2BytesPerCycle = 37.4;

// Their start, in microseconds and steps, and their end, in cycles.
constexpr double kClusterStart = 0.0605;
constexpr double kDrawnStart = 0.128;
constexpr double kDrawCycles = 1970;  // from one ticket to the next
constexpr double kFirstStepCost = 0.306;
constexpr double kJoinCycles = 517;
constexpr double kJoinedSumCycles = 0.399;
constexpr double kTwoWayCost = 0.535;  // where each of two blocks finishes half of the tile
constexpr double kFourSlicesCost = 1.82;
constexpr double kStreamKCycles = 11100;
constexpr double kShareCycles = 10900;

// Their energy, as an SM's cycles at the power limit. For DRAM, as the whole card's microseconds.
constexpr double kMathEnergy = 0.877;
constexpr double kSharedByteEnergy = 0.00054;
constexpr double kWrittenByteEnergy = 0.000969;
constexpr double kL2ByteEnergy = 0.00139;
constexpr double kDramMegabyteEnergy = 0.0334;

// Their epilogue.
constexpr double kTileCycles = 196;
constexpr double kSubtileCycles = 418;
constexpr double kSavedByIdleWarps = 0.326;  // whose rows lie past the matrix
constexpr double kPingpongIdleGain = 1.29;   // a factor on that, in ping-pong kernels
constexpr double kCooperativeStoreCost = 0.694;
constexpr double kOverlappedStoreCost = 1.17;  // beside the main loop of the other warp group
constexpr double kDeferredCost = 0.829;  // where half of the stores wait for the next main loop
constexpr double kVectorSubtileCycles = 1400;  // to move a subtile without TMA
constexpr double kPartialSubtileCost = 0.0232;
constexpr double kTransposedSubtileCost = 0.0752;
constexpr double kElementSubtileCost = 2.19;
constexpr double kVectorFetchCost = 1;
constexpr double kColdFetchCycles = 842;
constexpr double kElementFetchCost = 2.39;  // of c, over that of the result
constexpr double kFewRegistersCost = 1.26;

// The other kernels, in an SM's cycles for one warp's work.
constexpr double kLoneWarpCost = 10;         // with no other warp to hide its stalls
constexpr double kLoneDmmaCost = 0.582;      // the same for float64 tensor cores
constexpr double kLoneWideningCost = 0.906;  // and with float32 operands, which they widen first
constexpr double kSetupCycles = 23.3;
constexpr double kDirectSetupCycles = 117;
constexpr double kDirectLoadCycles = 7.32;  // of one element of each operand
constexpr double kShuffleCycles = 105;

// Of fixed tiles: a main loop for 128 bytes of shared memory, and 32 elements in or out.
constexpr double kMmaCycles = 0.359;
constexpr double kFloat64DmmaCycles = 0.139;
constexpr double kSimtCycles = 0.982;
constexpr double kSlicedCycles = 0.919;
constexpr double kShallowCycles = 0.693;
constexpr double kElementLoadCycles = 0.802;
constexpr double kShallowElementLoadCost = 2.32;
constexpr double kShallowDramCost = 1.1;
constexpr double kShallowTrips = 1.06;       // beside those of its steps
constexpr double kShallowEdgeCycles = 47.8;  // for each warp of a tile that checks its bounds
constexpr double kElementTripCost = 0.368;   // over a trip of vectors
constexpr double kStoreCycles = 4.71;
constexpr double kShallowStoreCost = 0.149;
constexpr double kSimtStoreCost = 1.33;
constexpr double kDmmaStoreCost = 0.578;
constexpr double kPartialLineCost = 1.37;  // of a dmma tile that writes parts of cache lines
constexpr double kRegisterStoreCost = 1.19;
constexpr double kUnalignedStoreCost = 1.86;
constexpr double kShallowUnalignedStoreCost = 2.7;
constexpr double kScatterCost = 2.44;
constexpr double kShallowScatterCost = 8.67;
constexpr double kShallowScatterBytes = 4.09;  // of L2's, for each element
constexpr double kAddedByC = 6.66;

// Of packed and streaming kernels.
constexpr double kCopyCycles = 5.99;
constexpr double kVectorsToStartRun = 14.3;
constexpr double kVectorsToEndUnalignedRun = 24.3;  // of the result
constexpr double kPackedTrips = 3.12;
constexpr double kPackedDramCost = 1.26;
constexpr double kAddedByPackedUnalignedResult = 0.557;
constexpr double kUnitCycles = 28.7;
constexpr double kAccessCycles = 1.66;      // of shared memory
constexpr double kAddedByConflict = 0.176;  // for each further turn that a bank takes
constexpr double kAddedByOddRows = 0.697;   // to the staging of a pair of sums
constexpr double kAddedByPackedC = 13.7;
constexpr double kFinishCycles = 49.1;

}  // namespace cutlass_ops::cost
