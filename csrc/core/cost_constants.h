// The constants of the cost model, fitted on an H100 to the times of every plan of random shapes
// by tools/fit_costs.py. Starts are in microseconds, and other times in cycles.
#pragma once

namespace cutlass_ops::cost {

// Memory. Costs are relative to reading a byte once from an aligned line.
constexpr double kL2Share = 0.318;        // of L2, that keeps an operand between waves
constexpr double kL2BytesPerCycle = 126;  // for each SM, with all of them reading
constexpr double kUnfairness = 0.0383;
constexpr double kWgmmaUnfairness = 0.0334;
constexpr double kMergedInClusters = 0.806;
constexpr double kMergedAlone = 1.8;
constexpr double kMergedOffLine = 0.074;
constexpr double kMulticast = 1.88;
constexpr double kMulticastGain = 1.78;
constexpr double kQueueOffLine = 0.00382;
constexpr double kMergedRun = 12;
constexpr double kRereadCost = 0.507;
constexpr double kWriteCost = 0.817;
constexpr double kOffLineCost = 3.57;
constexpr double kOffSectorCost = 6.05;
constexpr double kShortLineBytes = 170;

// wgmma main loops.
constexpr double kWgmmaStart = 1.21;
constexpr double kFullStart = 0.365;
constexpr double kFullShare = 0.0237;
constexpr double kClusterStart = 0.0252;
constexpr double kWgmmaScale = 0.296;
constexpr double kSmBytesPerCycle = 166;
constexpr double kTmaLine = 3.84;
constexpr double kRegisterFed = 2.75;
constexpr double kFirstStep = 1.35;
constexpr double kWgmmaDram = 0.933;
constexpr double kStepLatency = 4590;
constexpr double kLockstep = 0.0106;
constexpr double kQueue = 0.00424;
constexpr double kL2Slices = 14.4;
constexpr double kWgmmaL2 = 0.47;
constexpr double kDrift = 0.04;
constexpr double kDriftSteps = 537;
constexpr double kMathEnergy = 0.102;
constexpr double kL2Energy = 0.0029;
constexpr double kSharedEnergy = 0.00314;
constexpr double kIdleEnergy = 0.366;
constexpr double kDramEnergy = 0.32;
constexpr double kExposedMath = 0.0503;
constexpr double kBurstyWrites = 0.12;
constexpr double kStreamKStart = 14800;
constexpr double kStreamKByte = 0.115;
constexpr double kOutOfStep = 0.16;

// wgmma epilogues: a tile, and a patch by each way out and each way that c comes in.
constexpr double kWgmmaTile = 1270;
constexpr double kPatchPlain = 776;
constexpr double kPatchRolled = 1280;
constexpr double kPatchTma = 227;
constexpr double kPatchOffLine = 53.2;
constexpr double kPatchAlignedRows = 2020;
constexpr double kFewRegisters = 1.67;
constexpr double kShortRing = 1.08;
constexpr double kPatchRows = 1400;
constexpr double kPatchColumns = 1250;
constexpr double kPatchElements = 3160;
constexpr double kFetchAsync = 1030;
constexpr double kFetchRows = 4170;
constexpr double kFetchElements = 17700;
constexpr double kNarrowPatch = 0.326;  // the least share of a patch's time
constexpr double kCooperativePatch = 1.43;
constexpr double kHiddenStore = 1.08;

struct TiledCosts {
  double start, block, step;
  double alone, store_alone;  // how much slower a block is with no other to hide its latency
  double store;               // for each element, and relative to that:
  double idle_share, scatter, with_c;
  double dram, l2;
  double by_elements;
  double full_start, full;  // the added start once this share of the GPU's room is taken
};
constexpr TiledCosts kMma{0.46, 5890, 121,  1.09, 0.818,    0.389, 0.162,
                          4.16, 3.32, 0.99, 1.08, 0.000993, 1.27,  0.42};
constexpr TiledCosts kSimt{0.356, 1060, 181,   1.02,  1.55,     0.331, 0.422,
                           2.57,  2.44, 0.824, 0.721, 0.000999, 0.627, 0.557};
constexpr TiledCosts kSliced{0.183, 3820, 109,   0.96,  0.362,  0.349, 0.327,
                             2.9,   2.57, 0.435, 0.882, 0.0291, 1.13,  1.21};
constexpr TiledCosts kDmma{1.25, 273,  49.3, 1.23, 2.59,   0.0917, 2.96,
                           7.5,  2.35, 1.01, 1.2,  0.0187, 1.82,   1.63};

struct StagedCosts {
  double start, block, step, step_latency;
  double copy, copy_alone, store_copy;  // for each vector
  double read, by_size, sum, with_c, alone;
  double dram, run_gap, few_blocks, setup, meet;
  double full_start, full;
};
constexpr StagedCosts kPackedSimt{1.43, 60.3, 59.8,  51.8, 0.663, 3.15, 0.611, 1.67, 0.174, 3.04,
                                  8.97, 9.61, 0.835, 0.22, 0.35,  47.4, 0.05,  1.06, 0.304};
constexpr StagedCosts kPackedMma{1.66, 34.6, 49.6,  32.5, 0.882, 1.1,  0.989, 3.64,  1,    2.11,
                                 7.51, 8.2,  0.554, 4.67, 0.302, 24.4, 0.05,  0.811, 0.192};
constexpr StagedCosts kStreamingSimt{0.279, 405,    211,    254,  0.345, 0.0848, 1,
                                     1.21,  0.0589, 10.5,   1.02, 21.4,  0.989,  0.118,
                                     0.129, 888,    0.0637, 1.44, 0.635};
constexpr StagedCosts kStreamingMma{1.04,   210,  57.9,  574,   0.622, 0.216, 1,
                                    2.65,   1,    0.548, 1.29,  17.2,  0.875, 0.906,
                                    0.0704, 1740, 0.833, 0.321, 0.256};

constexpr double kDirectStart = 1.12;
constexpr double kDirectWarp = 49.9;
constexpr double kDirectRound = 22;
constexpr double kDirectLine = 0.644;
constexpr double kDirectLatency = 12.2;
constexpr double kDirectRoundLatency = 6.54;
constexpr double kDirectLineLatency = 0.784;
constexpr double kDirectShuffle = 153;
constexpr double kDirectFullStart = 0.38;
constexpr double kDirectFullWarps = 2.84;
constexpr double kDirectMiss = 1890;
constexpr double kDirectCached = 0.307;
constexpr double kDirectDram = 1.37;

// The passes before and after a product, in trips through DRAM for each byte.
constexpr double kRepackStart = 2.76;
constexpr double kRepackPasses = 1.62;
constexpr double kTransposePasses = 2.46;
constexpr double kCachedPasses = 0.325;
constexpr double kPointwiseStart = 2;
constexpr double kReduceStart = 1.19;
constexpr double kReduceLevel = 0.11;
constexpr double kReduceRead = 0.968;
constexpr double kReduceWrite = 0.823;
constexpr double kReduceScatter = 16.7;

}  // namespace cutlass_ops::cost
