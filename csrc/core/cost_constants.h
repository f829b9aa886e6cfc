// The constants of the cost model, fitted on an H100 to the times of every plan of random shapes
// (`bench --mode selection`). Starts are in microseconds, and other times in cycles.
#pragma once

namespace cutlass_ops::cost {

// Memory. Costs are relative to reading a byte once from an aligned line.
constexpr double kL2Share = 0.4;         // of L2, that keeps an operand between waves
constexpr double kL2BytesPerCycle = 32;  // for each SM, with all of them reading
constexpr double kMergedShare = 0.6;
constexpr double kMergedRun = 12;
constexpr double kRereadCost = 1;
constexpr double kWriteCost = 1;
constexpr double kOffLineCost = 1.2;
constexpr double kOffSectorCost = 1.4;
constexpr double kShortLineBytes = 48;

// wgmma main loops.
constexpr double kWgmmaStart = 1.3;
constexpr double kClusterStart = 0.3;
constexpr double kWgmmaScale = 1;
constexpr double kSmBytesPerCycle = 65;
constexpr double kFillBytesPerCycle = 100;
constexpr double kStepLatency = 1200;
constexpr double kThrottle = 0.9;
constexpr double kThrottleByte = 0.003;
constexpr double kStreamKStart = 2500;
constexpr double kStreamKByte = 0.025;
constexpr double kOutOfStep = 0.4;

// wgmma epilogues: a tile, and a patch by each way out and each way that c comes in.
constexpr double kWgmmaTile = 400;
constexpr double kPatchTma = 500;
constexpr double kPatchRows = 1100;
constexpr double kPatchColumns = 1100;
constexpr double kPatchElements = 4000;
constexpr double kFetchAsync = 500;
constexpr double kFetchRows = 1500;
constexpr double kFetchElements = 6000;
constexpr double kNarrowPatch = 0.4;  // the least share of a patch's time
constexpr double kCooperativePatch = 1.1;
constexpr double kHiddenStore = 1;

struct TiledCosts {
  double start, block, step;
  double alone, store_alone;  // how much slower a block is with no other to hide its latency
  double store;               // for each element, and relative to that:
  double idle_share, scatter, with_c;
  double dram;
};
constexpr TiledCosts kMma{1.5, 2000, 150, 1, 2, 0.3, 0.3, 2, 1.5, 1};
constexpr TiledCosts kSimt{1.5, 2000, 150, 0.5, 2, 0.5, 0.3, 2, 1.5, 1};
constexpr TiledCosts kSliced{1.2, 2000, 100, 0.5, 2, 0.15, 0.3, 3, 1.5, 1};
constexpr TiledCosts kDmma{1.2, 2000, 100, 0.5, 2, 0.15, 0.3, 3, 1.5, 1};

struct StagedCosts {
  double start, block, step, step_latency;
  double copy, copy_alone, store_copy;  // for each vector
  double read, by_size, sum, with_c, alone;
  double dram, run_gap;
};
constexpr StagedCosts kPackedSimt{1.1, 1200, 200, 200, 0.25, 0.5, 1.2, 1.5, 1, 2, 3, 3, 1, 1};
constexpr StagedCosts kPackedMma{1.1, 1200, 200, 200, 0.25, 0.5, 1.2, 3, 1, 2, 3, 3, 1, 1};
constexpr StagedCosts kStreamingSimt{1.3, 1500, 200, 500, 0.25, 0.3, 1, 1.5, 1, 4, 1.1, 3, 1, 1};
constexpr StagedCosts kStreamingMma{1.3, 1500, 200, 500, 0.25, 0.3, 1, 3, 1, 4, 1.1, 3, 1, 1};

constexpr double kDirectStart = 0.9;
constexpr double kDirectWarp = 30;
constexpr double kDirectRound = 20;
constexpr double kDirectLine = 1;
constexpr double kDirectLatency = 300;
constexpr double kDirectRoundLatency = 700;
constexpr double kDirectDram = 1.1;

// The passes before and after a product, in trips through DRAM for each byte.
constexpr double kRepackStart = 1.5;
constexpr double kRepackPasses = 2.1;
constexpr double kTransposePasses = 2.4;
constexpr double kCachedPasses = 0.7;
constexpr double kPointwiseStart = 2;
constexpr double kReduceStart = 1.5;
constexpr double kReduceRead = 0.6;
constexpr double kReduceWrite = 0.5;
constexpr double kReduceScatter = 2;

}  // namespace cutlass_ops::cost
