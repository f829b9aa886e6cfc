// The constants of the cost model, fitted on an H100 to the times of every plan of random shapes
// (`bench --mode selection`). Starts are in microseconds, and other times in cycles.
#pragma once

namespace cutlass_ops::cost {

// Memory. Costs are relative to reading a byte once from an aligned line.
constexpr double kL2Share = 0.178;         // of L2, that keeps an operand between waves
constexpr double kL2BytesPerCycle = 65.1;  // for each SM, with all of them reading
constexpr double kUnfairness = 0.1;
constexpr double kWgmmaUnfairness = 0.1;
constexpr double kMergedInClusters = 0.242;
constexpr double kMergedAlone = 0.0562;
constexpr double kMergedRun = 8.85;
constexpr double kRereadCost = 0.277;
constexpr double kWriteCost = 1.23;
constexpr double kOffLineCost = 1.41;
constexpr double kOffSectorCost = 3.12;
constexpr double kShortLineBytes = 126;

// wgmma main loops.
constexpr double kWgmmaStart = 0.842;
constexpr double kFullStart = 17.7;
constexpr double kFullShare = 0.0586;
constexpr double kClusterStart = 0.0681;
constexpr double kWgmmaScale = 0.481;
constexpr double kSmBytesPerCycle = 66.1;
constexpr double kTmaLine = 2.74;
constexpr double kRegisterFed = 2.21;
constexpr double kFirstStep = 0.969;
constexpr double kWgmmaDram = 0.991;
constexpr double kStepLatency = 5850;
constexpr double kThrottle = 1.24;
constexpr double kThrottleByte = 0.000558;
constexpr double kExposedMath = 0.0741;
constexpr double kStreamKStart = 15300;
constexpr double kStreamKByte = 0.113;
constexpr double kOutOfStep = 0.175;

// wgmma epilogues: a tile, and a patch by each way out and each way that c comes in.
constexpr double kWgmmaTile = 722;
constexpr double kPatchPlain = 992;
constexpr double kPatchRolled = 1210;
constexpr double kPatchTma = 71;
constexpr double kPatchOffLine = 49.9;
constexpr double kPatchAlignedRows = 2680;
constexpr double kFewRegisters = 1.98;
constexpr double kShortRing = 1.52;
constexpr double kPatchRows = 1690;
constexpr double kPatchColumns = 1440;
constexpr double kPatchElements = 6690;
constexpr double kFetchAsync = 1610;
constexpr double kFetchRows = 2920;
constexpr double kFetchElements = 13200;
constexpr double kNarrowPatch = 0.387;  // the least share of a patch's time
constexpr double kCooperativePatch = 1.77;
constexpr double kHiddenStore = 0.911;

struct TiledCosts {
  double start, block, step;
  double alone, store_alone;  // how much slower a block is with no other to hide its latency
  double store;               // for each element, and relative to that:
  double idle_share, scatter, with_c;
  double dram, l2;
  double full_start, full;  // the added start once this share of the GPU's room is taken
};
constexpr TiledCosts kMma{0.45, 5530, 82.3, 1.46, 1.01, 0.377, 0.136, 4.06, 3, 1.08, 0.971, 1.44, 0.57};
constexpr TiledCosts kSimt{0.363, 840, 182, 1.06, 1.5, 0.34, 0.55, 3.24, 3.01, 0.772, 0.646, 0.75, 0.655};
constexpr TiledCosts kSliced{0.107, 4090, 111, 1.14, 0.373, 0.457, 0.328, 2.77, 2.57, 0.381, 1.2, 0.805, 0.804};
constexpr TiledCosts kDmma{0.9, 365, 30.8, 1.83, 2.03, 0.104, 3.15, 12, 2.56, 0.875, 0.939, 2, 1.73};

struct StagedCosts {
  double start, block, step, step_latency;
  double copy, copy_alone, store_copy;  // for each vector
  double read, by_size, sum, with_c, alone;
  double dram, run_gap, few_blocks, setup, meet;
  double full_start, full;
};
constexpr double kStagedEfficiency = 0.5;
constexpr StagedCosts kPackedSimt{1.19, 64.7, 83.3, 55, 0.6, 3.26, 0.682, 1.78, 0.151, 2.92, 9.93, 11, 0.749, 0.124, 0.225, 60.4, 0.05, 1.2, 0.259};
constexpr StagedCosts kPackedMma{1.39, 31.1, 143, 29.4, 0.821, 1.45, 1.01, 3.77, 1, 2.09, 7.22, 10.4, 0.363, 6.74, 0.293, 89.4, 0.05, 0.997, 0.193};
constexpr StagedCosts kStreamingSimt{0.203, 401, 218, 275, 0.274, 0.0666, 1, 1.25, 0.0551, 9.02, 1.31, 21.5, 0.878, 0.0408, 0.0531, 1000, 0.0609, 2.47, 0.751};
constexpr StagedCosts kStreamingMma{0.919, 133, 35, 632, 0.619, 0.111, 1, 2.25, 1, 0.505, 1.41, 27, 0.804, 0.543, 0.0401, 2060, 1.43, 0.413, 0.233};

constexpr double kDirectStart = 1.05;
constexpr double kDirectWarp = 58.6;
constexpr double kDirectRound = 31.2;
constexpr double kDirectLine = 0.53;
constexpr double kDirectLatency = 11.3;
constexpr double kDirectRoundLatency = 6.24;
constexpr double kDirectLineLatency = 1.33;
constexpr double kDirectShuffle = 108;
constexpr double kDirectFullStart = 0.426;
constexpr double kDirectFullWarps = 2.44;
constexpr double kDirectMiss = 1760;
constexpr double kDirectCached = 0.269;
constexpr double kDirectDram = 1.02;

// The passes before and after a product, in trips through DRAM for each byte.
constexpr double kRepackStart = 4.19;
constexpr double kRepackPasses = 2.5;
constexpr double kTransposePasses = 2.81;
constexpr double kCachedPasses = 0.379;
constexpr double kPointwiseStart = 2;
constexpr double kReduceStart = 1.84;
constexpr double kReduceLevel = 0.0773;
constexpr double kReduceRead = 1.41;
constexpr double kReduceWrite = 0.877;
constexpr double kReduceScatter = 21.6;

}  // namespace cutlass_ops::cost
