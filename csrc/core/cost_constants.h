// The prices of the cost model, fitted to Hopper's times. See docs/tuning.md.
#pragma once

namespace cutlass_ops::cost {

// Launches, in microseconds. A kernel that fills the GPU leaves the next no room to set itself up.
constexpr double kWgmmaStart = 1.69;
constexpr double kFullStart = 1.34;
constexpr double kWgmmaFullStart = 0.22;
constexpr double kDirectFullStart = 0.39;
constexpr double kBlockStart = 0.0015;  // the GPU starts one block at a time
constexpr double kRepackStart = 4.09;
constexpr double kPointwiseStart = 2;  // of one of torch's, which does not overlap the product
constexpr double kReduceStart = 1.02;
constexpr double kReduceLevel = 0.101;  // for each doubling of the slices

// Memory. A cost is relative to that of the plain case.
constexpr double kLatencyCycles = 1080;
constexpr double kL2BytesPerCycle = 39.2;      // for each SM, with all of them reading
constexpr double kAddedByStraddling = 0.0907;  // cache lines, and as much again for sectors
constexpr double kShortRunBytes = 11.7;        // as if added to each run that is read from DRAM
constexpr double kShortColumnRunBytes = 3.47;
constexpr double kAddedByUnalignedResult = 1.66;
constexpr double kShortWrittenRunBytes = 5.66;
constexpr double kAddedByTransposing = 1.11;
constexpr double kSavedByCachedCopy = 0.526;  // of its two trips through DRAM
constexpr double kAddedBySwapping = 0.0115;
constexpr double kReduceScatterCost = 11.5;

// The main loop of wgmma kernels, in cycles for one step of K.
constexpr double kWgmmaCost = 1.03;
constexpr double kPingpongStepCycles = 12.6;
constexpr double kCooperativeStepCycles = 15.7;
constexpr double kRegisterFedStepCycles = 192;
constexpr double kSharedByteCycles = 0.00507;
constexpr double kReadOfACost = 1.2;  // over that of b
constexpr double kWrittenByteCycles = 0.00544;
constexpr double kAddedByLockstep = 0.00411;  // for each block that shares an operand
constexpr double kTurnCycles = 234;           // for each tile of a ping-pong kernel

// Their loads.
constexpr double kTmaRowCycles = 1.56;
constexpr double kAddedOutside = 3.25;  // to a row of a box that TMA fills with zeros
constexpr double kAddedPastK = 1.05;
constexpr double kArrivingRowCycles = 0.717;
constexpr double kShortRowCost = 0.563;
constexpr double kColumnLoadCost = 0.919;    // of an operand whose rows run along M or N
constexpr double kMergedByNeighbour = 0.12;  // of the requests to L2
constexpr double kQueueCycles = 0.149;
constexpr double kLoaderStepCycles = 196;
constexpr double kTmaBoxCycles = 16.5;
constexpr double kSignalCycles = 8.72;  // to each block that shares an operand
constexpr double kStageCycles = 882;    // from freeing a stage until it is full again
constexpr double kMissCycles = 945;
constexpr double kSignalledStageCycles = 193;
constexpr double kWgmmaDramCost = 0.909;
constexpr double kAddedByCrowding = 0.0976;
constexpr double kTmaL2BytesPerCycle = 37.2;

// Their start, in microseconds and steps, and their end, in cycles.
constexpr double kClusterStart = 0.103;
constexpr double kDrawnStart = 0.139;
constexpr double kDrawCycles = 1810;  // from one ticket to the next
constexpr double kFirstStepCost = 0.342;
constexpr double kJoinCycles = 785;
constexpr double kJoinedSumCycles = 0.296;
constexpr double kTwoWayCost = 0.714;  // where each of two blocks finishes half of the tile
constexpr double kFourSlicesCost = 2.11;
constexpr double kStreamKCycles = 11400;
constexpr double kShareCycles = 11900;

// Their energy, as an SM's cycles at the power limit. For DRAM, as the whole card's microseconds.
constexpr double kMathEnergy = 0.87;
constexpr double kSharedByteEnergy = 0.000571;
constexpr double kWrittenByteEnergy = 0.00107;
constexpr double kL2ByteEnergy = 0.00165;
constexpr double kDramMegabyteEnergy = 0.0372;

// Their epilogue.
constexpr double kTileCycles = 151;
constexpr double kSubtileCycles = 303;
constexpr double kCooperativeStoreCost = 0.89;
constexpr double kOverlappedStoreCost = 1.25;  // beside the main loop of the other warp group
constexpr double kDeferredCost = 0.874;  // where half of the stores wait for the next main loop
constexpr double kVectorSubtileCycles = 873;  // to move a subtile without TMA
constexpr double kPartialSubtileCost = 0.0203;
constexpr double kTransposedSubtileCost = 0.0817;
constexpr double kElementSubtileCost = 2.4;
constexpr double kVectorFetchCost = 0.485;
constexpr double kColdFetchCycles = 1110;
constexpr double kElementFetchCost = 2.49;  // of c, over that of the result
constexpr double kFewRegistersCost = 1.19;

// The other kernels, in an SM's cycles for one warp's work.
constexpr double kLoneWarpCost = 9.49;  // with no other warp to hide its stalls
constexpr double kLoneDmmaCost = 1.57;  // the same for float64 tensor cores
constexpr double kSetupCycles = 29.2;
constexpr double kDirectSetupCycles = 175;
constexpr double kDirectLoadCycles = 6.72;  // of one element of each operand
constexpr double kShuffleCycles = 190;

// Of fixed tiles: a main loop for 128 bytes of shared memory, and 32 elements in or out.
constexpr double kMmaCycles = 0.321;
constexpr double kSimtCycles = 1.03;
constexpr double kSlicedCycles = 1.03;
constexpr double kShallowCycles = 0.879;
constexpr double kElementLoadCycles = 1.17;
constexpr double kShallowElementLoadCost = 3.13;
constexpr double kStoreCycles = 4.13;
constexpr double kShallowStoreCost = 0.0911;
constexpr double kSimtStoreCost = 1.37;
constexpr double kDmmaStoreCost = 0.655;
constexpr double kRegisterStoreCost = 0.737;
constexpr double kUnalignedStoreCost = 1.84;
constexpr double kShallowUnalignedStoreCost = 3.11;
constexpr double kScatterCost = 3.66;
constexpr double kAddedByC = 7.16;

// Of packed and streaming kernels.
constexpr double kCopyCycles = 5.37;
constexpr double kVectorsToStartRun = 16.8;
constexpr double kUnitCycles = 24;
constexpr double kAccessCycles = 1.73;     // of shared memory
constexpr double kAddedByOddRows = 0.861;  // to the staging of a pair of sums
constexpr double kAddedByPackedC = 10.6;
constexpr double kFinishCycles = 50.6;

}  // namespace cutlass_ops::cost
