// The constants of the cost model, fitted on an H100 to the times of every plan of random shapes
// (`bench --mode selection`). Starts are in microseconds, and other times in cycles.
#pragma once

namespace cutlass_ops::cost {

// Memory. Costs are relative to reading a byte once from an aligned line.
constexpr double kL2Share = 0.292;         // of L2, that keeps an operand between waves
constexpr double kL2BytesPerCycle = 44.2;  // for each SM, with all of them reading
constexpr double kUnfairness = 0.00996;
constexpr double kMergedInClusters = 0.344;
constexpr double kMergedAlone = 0.134;
constexpr double kMergedRun = 8.9;
constexpr double kRereadCost = 0.712;
constexpr double kWriteCost = 1.02;
constexpr double kOffLineCost = 1.58;
constexpr double kOffSectorCost = 3.05;
constexpr double kShortLineBytes = 133;

// wgmma main loops.
constexpr double kWgmmaStart = 0.726;
constexpr double kFullStart = 0.998;
constexpr double kFullShare = 0.53;
constexpr double kClusterStart = 0.0857;
constexpr double kWgmmaScale = 0.831;
constexpr double kSmBytesPerCycle = 101;
constexpr double kTmaLine = 2.62;
constexpr double kRegisterFed = 1.58;
constexpr double kFirstStep = 0.592;
constexpr double kWgmmaDram = 0.986;
constexpr double kStepLatency = 4370;
constexpr double kThrottle = 0.675;
constexpr double kThrottleByte = 0.00228;
constexpr double kStreamKStart = 8350;
constexpr double kStreamKByte = 0.0547;
constexpr double kOutOfStep = 0.165;

// wgmma epilogues: a tile, and a patch by each way out and each way that c comes in.
constexpr double kWgmmaTile = 589;
constexpr double kPatchPlain = 503;
constexpr double kPatchRolled = 594;
constexpr double kPatchTma = 107;
constexpr double kPatchOffLine = 120;
constexpr double kPatchAlignedRows = 2440;
constexpr double kFewRegisters = 2.1;
constexpr double kShortRing = 1.4;
constexpr double kPatchRows = 1060;
constexpr double kPatchColumns = 1270;
constexpr double kPatchElements = 4030;
constexpr double kFetchAsync = 942;
constexpr double kFetchRows = 1970;
constexpr double kFetchElements = 8430;
constexpr double kNarrowPatch = 0.354;  // the least share of a patch's time
constexpr double kCooperativePatch = 1.57;
constexpr double kHiddenStore = 1.18;

struct TiledCosts {
  double start, block, step;
  double alone, store_alone;  // how much slower a block is with no other to hide its latency
  double store;               // for each element, and relative to that:
  double idle_share, scatter, with_c;
  double dram, l2;
};
constexpr TiledCosts kMma{1.67, 5170, 231, 0.929, 0.969, 0.377, 0.286, 3.69, 2.4, 1, 0.919};
constexpr TiledCosts kSimt{1.38, 1910, 158, 0.763, 1.25, 0.437, 0.294, 2.31, 2.21, 1.01, 0.785};
constexpr TiledCosts kSliced{0.436, 3220, 108, 1.13, 0.838, 0.371, 0.379, 3.39, 1.39, 0.68, 0.817};
constexpr TiledCosts kDmma{1.07, 359, 143, 0.89, 3.05, 0.168, 0.958, 7.24, 1.72, 1.02, 0.829};

struct StagedCosts {
  double start, block, step, step_latency;
  double copy, copy_alone, store_copy;  // for each vector
  double read, by_size, sum, with_c, alone;
  double dram, run_gap, few_blocks, setup, meet;
};
constexpr double kStagedEfficiency = 0.5;
constexpr StagedCosts kPackedSimt{2.12, 140, 64.6, 98.8,  0.884, 0.477, 0.541, 1.92, 0.565,
                                  3.07, 13,  3.16, 0.853, 0.399, 0.566, 50.4,  0.05};
constexpr StagedCosts kPackedMma{1.56, 77.5, 163,  71.3,  0.469, 1.61,  0.978, 5.86, 1,
                                 2.47, 10.2, 8.55, 0.677, 2.73,  0.297, 89.5,  0.05};
constexpr StagedCosts kStreamingSimt{0.739, 388,   151,  202,   0.225, 0.299, 1,   1.21,  0.227,
                                     15.4,  0.828, 18.1, 0.914, 1.12,  0.362, 570, 0.0431};
constexpr StagedCosts kStreamingMma{0.99, 750,  146,  399,   0.422, 0.615, 1,    2.29, 1,
                                    1.44, 1.03, 24.8, 0.438, 0.93,  0.233, 1650, 0.719};

constexpr double kDirectStart = 1.23;
constexpr double kDirectWarp = 63.8;
constexpr double kDirectRound = 22.8;
constexpr double kDirectLine = 1.11;
constexpr double kDirectLatency = 30.3;
constexpr double kDirectRoundLatency = 56.2;
constexpr double kDirectLineLatency = 2.27;
constexpr double kDirectShuffle = 43;
constexpr double kDirectDram = 0.922;

// The passes before and after a product, in trips through DRAM for each byte.
constexpr double kRepackStart = 3.28;
constexpr double kRepackPasses = 1.82;
constexpr double kTransposePasses = 3.77;
constexpr double kCachedPasses = 0.3;
constexpr double kPointwiseStart = 2;
constexpr double kReduceStart = 1.73;
constexpr double kReduceLevel = 0.0921;
constexpr double kReduceRead = 0.982;
constexpr double kReduceWrite = 0.95;
constexpr double kReduceScatter = 15;

}  // namespace cutlass_ops::cost
