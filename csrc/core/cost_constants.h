// The constants of the cost model, fitted on an H100 to the times of every plan of random shapes
// (`bench --mode selection`). Starts are in microseconds, and other times in cycles.
#pragma once

namespace cutlass_ops::cost {

// Memory. Costs are relative to reading a byte once from an aligned line.
constexpr double kL2Share = 0.287;         // of L2, that keeps an operand between waves
constexpr double kL2BytesPerCycle = 55.1;  // for each SM, with all of them reading
constexpr double kUnfairness = 0.101;
constexpr double kWgmmaUnfairness = 0.1;
constexpr double kMergedInClusters = 0.199;
constexpr double kMergedAlone = 0.0619;
constexpr double kMergedRun = 9.11;
constexpr double kRereadCost = 0.304;
constexpr double kWriteCost = 1.2;
constexpr double kOffLineCost = 2.24;
constexpr double kOffSectorCost = 3.25;
constexpr double kShortLineBytes = 132;

// wgmma main loops.
constexpr double kWgmmaStart = 0.921;
constexpr double kFullStart = 7.07;
constexpr double kFullShare = 0.0896;
constexpr double kClusterStart = 0.0922;
constexpr double kWgmmaScale = 0.591;
constexpr double kSmBytesPerCycle = 76.2;
constexpr double kTmaLine = 2.74;
constexpr double kRegisterFed = 2.29;
constexpr double kFirstStep = 0.558;
constexpr double kWgmmaDram = 0.896;
constexpr double kStepLatency = 6680;
constexpr double kThrottle = 0.735;
constexpr double kThrottleByte = 0.00134;
constexpr double kExposedMath = 0.198;
constexpr double kBurstyWrites = 0.134;
constexpr double kStreamKStart = 14500;
constexpr double kStreamKByte = 0.0954;
constexpr double kOutOfStep = 0.197;

// wgmma epilogues: a tile, and a patch by each way out and each way that c comes in.
constexpr double kWgmmaTile = 275;
constexpr double kPatchPlain = 1030;
constexpr double kPatchRolled = 1270;
constexpr double kPatchTma = 118;
constexpr double kPatchOffLine = 49.6;
constexpr double kPatchAlignedRows = 2770;
constexpr double kFewRegisters = 1.73;
constexpr double kShortRing = 1.66;
constexpr double kPatchRows = 1480;
constexpr double kPatchColumns = 1490;
constexpr double kPatchElements = 5800;
constexpr double kFetchAsync = 1230;
constexpr double kFetchRows = 2000;
constexpr double kFetchElements = 10800;
constexpr double kNarrowPatch = 0.416;  // the least share of a patch's time
constexpr double kCooperativePatch = 1.24;
constexpr double kHiddenStore = 1.14;

struct TiledCosts {
  double start, block, step;
  double alone, store_alone;  // how much slower a block is with no other to hide its latency
  double store;               // for each element, and relative to that:
  double idle_share, scatter, with_c;
  double dram, l2;
  double full_start, full;  // the added start once this share of the GPU's room is taken
};
constexpr TiledCosts kMma{0.841, 8960, 137,   1.69,  0.814, 0.368, 0.134,
                          4.75,  3.42, 0.991, 0.939, 0.996, 0.589};
constexpr TiledCosts kSimt{0.344, 1090, 177,   0.957, 1.68, 0.403, 0.424,
                           3.76,  2.8,  0.805, 0.722, 0.59, 0.56};
constexpr TiledCosts kSliced{0.191, 3400, 112,   1.23, 0.363, 0.536, 0.303,
                             3.36,  2.51, 0.448, 0.88, 1,     0.905};
constexpr TiledCosts kDmma{1.09, 229,  52.3,  1.43, 3.13, 0.0976, 3.36,
                           9.93, 2.84, 0.908, 1.08, 1.53, 1.23};

struct StagedCosts {
  double start, block, step, step_latency;
  double copy, copy_alone, store_copy;  // for each vector
  double read, by_size, sum, with_c, alone;
  double dram, run_gap, few_blocks, setup, meet;
  double full_start, full;
};
constexpr double kStagedEfficiency = 0.5;
constexpr StagedCosts kPackedSimt{1.15, 57.6, 70.2,  49.8,  0.693, 3.24, 0.612, 1.96, 0.216, 2.46,
                                  10.4, 10.7, 0.822, 0.209, 0.347, 51.5, 0.05,  1.26, 0.291};
constexpr StagedCosts kPackedMma{1.23, 36.4, 115,   34.1, 0.762, 1.26, 0.924, 3.91, 1,    2.54,
                                 9.27, 9.56, 0.542, 4.59, 0.296, 72.1, 0.05,  1.07, 0.201};
constexpr StagedCosts kStreamingSimt{0.261, 318,    201,    218,  0.29, 0.106, 1,
                                     1.28,  0.0789, 7.83,   2.28, 21.4, 0.885, 0.105,
                                     0.12,  840,    0.0519, 2.18, 0.688};
constexpr StagedCosts kStreamingMma{0.784, 235,  41.5,  588,   0.626, 0.27,  1,
                                    1.78,  1,    0.674, 1.59,  33.5,  0.669, 0.626,
                                    0.072, 2370, 1.33,  0.429, 0.266};

constexpr double kDirectStart = 1.06;
constexpr double kDirectWarp = 63;
constexpr double kDirectRound = 25.5;
constexpr double kDirectLine = 0.969;
constexpr double kDirectLatency = 12.1;
constexpr double kDirectRoundLatency = 6.47;
constexpr double kDirectLineLatency = 1.12;
constexpr double kDirectShuffle = 45.2;
constexpr double kDirectFullStart = 0.383;
constexpr double kDirectFullWarps = 2.51;
constexpr double kDirectMiss = 1830;
constexpr double kDirectCached = 0.317;
constexpr double kDirectDram = 0.974;

// The passes before and after a product, in trips through DRAM for each byte.
constexpr double kRepackStart = 3.5;
constexpr double kRepackPasses = 2.16;
constexpr double kTransposePasses = 3.59;
constexpr double kCachedPasses = 0.507;
constexpr double kPointwiseStart = 2;
constexpr double kReduceStart = 1.82;
constexpr double kReduceLevel = 0.0664;
constexpr double kReduceRead = 1.82;
constexpr double kReduceWrite = 1.86;
constexpr double kReduceScatter = 24.1;

}  // namespace cutlass_ops::cost
