// The constants of the cost model, fitted on an H100 to the times of every plan of random shapes
// by tools/fit_costs.py. Starts are in microseconds, and other times in cycles.
#pragma once

namespace cutlass_ops::cost {

// Memory. Costs are relative to reading a byte once from an aligned line.
constexpr double kL2Share = 0.161;        // of L2, that keeps an operand between waves
constexpr double kL2BytesPerCycle = 135;  // for each SM, with all of them reading
constexpr double kUnfairness = 0.0263;
constexpr double kWgmmaUnfairness = 0.0236;
constexpr double kMerged = 0.27;
constexpr double kMergedOffLine = 0.0686;
constexpr double kMulticastGain = 2.69;
constexpr double kQueueOffLine = 0.00228;
constexpr double kMergedRun = 41.7;
constexpr double kRereadCost = 0.664;
constexpr double kWriteCost = 0.86;
constexpr double kOffLineCost = 1.18;
constexpr double kOffSectorCost = 1.82;
constexpr double kScatteredBytes = 50.1;
constexpr double kShortLineBytes = 149;

// wgmma main loops.
constexpr double kWgmmaStart = 1.09;
constexpr double kFullStart = 0.323;
constexpr double kFullShare = 0.0148;
constexpr double kLargeClusterStart = 0.0345;
constexpr double kStraddle = 1.02;
constexpr double kClusterStart = 0.196;
constexpr double kWgmmaScale = 0.151;
constexpr double kSmBytesPerCycle = 138;
constexpr double kTmaLine = 3.1;
constexpr double kTmaOffLine = 6.38;
constexpr double kTmaOffSector = 8.4;
constexpr double kRegisterFed = 2.27;
constexpr double kFirstStep = 1.37;
constexpr double kWgmmaDram = 0.974;
constexpr double kCrowdedGroups = 0.092;
constexpr double kStepLatency = 4820;
constexpr double kLockstep = 0.0033;
constexpr double kQueue = 0.000908;
constexpr double kL2Slices = 4.87;
constexpr double kWgmmaL2 = 0.708;
constexpr double kDrift = 0.0212;
constexpr double kDriftSteps = 1010;
constexpr double kMathEnergy = 0.168;
constexpr double kL2Energy = 0.00527;
constexpr double kSharedEnergy = 0.00357;
constexpr double kRequestEnergy = 0.000569;
constexpr double kIdleEnergy = 0.412;
constexpr double kDramEnergy = 0.119;
constexpr double kExposedMath = 0.0153;
constexpr double kStreamKStart = 22400;
constexpr double kStreamKByte = 0.143;
constexpr double kOutOfStep = 0.194;

// wgmma epilogues: a tile, and a patch by each way out and each way that c comes in.
constexpr double kWgmmaTile = 703;
constexpr double kPatchPlain = 727;
constexpr double kPatchRolled = 1150;
constexpr double kPatchTma = 134;
constexpr double kPatchOffLine = 195;
constexpr double kPatchAlignedRows = 2700;
constexpr double kFewRegisters = 1.37;
constexpr double kShortRing = 1.35;
constexpr double kPatchRows = 1940;
constexpr double kPatchColumns = 1250;
constexpr double kPatchElements = 5000;
constexpr double kFetchAsync = 1600;
constexpr double kFetchRows = 3490;
constexpr double kFetchElements = 8230;
constexpr double kNarrowPatch = 0.507;  // the least share of a patch's time
constexpr double kCooperativePatch = 1.52;
constexpr double kHiddenStore = 1.05;

struct TiledCosts {
  double start, block, step;
  double alone, store_alone;  // how much slower a block is with no other to hide its latency
  double store;               // for each element, and relative to that:
  double idle_share, scatter, with_c;
  double dram, l2;
  double by_elements;
  double full_start, full;  // the added start once this share of the GPU's room is taken
  double ragged;            // the added cost of a store that is unaligned or not a whole tile wide
  double shallow;           // the added cost of DRAM to a block of one step
};
constexpr TiledCosts kMma{0.336, 4880, 98.5, 1.67,     1.02, 0.283, 0.227, 3.02,
                          2.29,  1,    1.56, 0.000932, 1.56, 0.478, 0.413, 0.138};
constexpr TiledCosts kSimt{0.494, 1310, 189,   1.27,     1.79,  0.257, 0.39,  1.84,
                           3.17,  1.53, 0.721, 0.000997, 0.874, 0.676, 0.326, 0.151};
constexpr TiledCosts kSliced{0.175, 3470,  114,   1.21,   0.514, 0.357, 0.381, 2.41,
                             3.28,  0.707, 0.867, 0.0347, 1.43,  0.639, 0.417, 0.15};
constexpr TiledCosts kDmma{0.138, 2130,  57.4, 2.8,    1.5,  0.052, 4.39, 6.54,
                           2.06,  0.997, 4.03, 0.0267, 1.81, 0.499, 1.6,  0.146};

struct StagedCosts {
  double start, block, step, step_latency;
  double copy, copy_alone, store_copy;  // for each vector
  double read, by_size, sum, with_c, alone;
  double dram, run_gap, few_blocks, setup, meet;
  double finish, finish_c, finish_alone;  // for each element of the result
  double full_start, full;
};
constexpr StagedCosts kPackedSimt{1.43,  73.4,    157,   61.2, 0.423, 4.14,  0.874, 1.65,
                                  0.182, 1.75,    8.39,  11.3, 0.934, 0.188, 0.318, 62.2,
                                  0.05,  0.00955, 0.257, 5.76, 1.19,  0.456};
constexpr StagedCosts kPackedMma{1.59, 33.2,    117,   31.4, 0.77,  3.05, 1.24,  3.37,
                                 1,    1.88,    4.6,   6.28, 0.631, 6.6,  0.314, 40.5,
                                 0.05, 0.00998, 0.306, 7.07, 0.825, 0.22};
constexpr StagedCosts kStreamingSimt{0.171,  529,   282,   881,  0.327, 0.0681, 1,     1.09,
                                     0.0437, 10.4,  0.945, 13.6, 1,     0.0951, 0.136, 661,
                                     0.0635, 0.779, 0.419, 2.46, 1.54,  0.593};
constexpr StagedCosts kStreamingMma{0.953, 138,  70.4,  373,  0.359, 0.831, 1,      2.18,
                                    1,     0.87, 0.723, 11.4, 0.873, 0.655, 0.0445, 2010,
                                    0.223, 1.41, 0.195, 2.43, 0.274, 0.476};

constexpr double kDirectStart = 1.13;
constexpr double kDirectWarp = 73.5;
constexpr double kDirectRound = 17.9;
constexpr double kDirectLine = 0.82;
constexpr double kDirectLatency = 11.3;
constexpr double kDirectRoundLatency = 6.32;
constexpr double kDirectLineLatency = 0.441;
constexpr double kDirectShuffle = 149;
constexpr double kDirectFullStart = 0.372;
constexpr double kDirectFullWarps = 1.92;
constexpr double kDirectMiss = 2240;
constexpr double kDirectCached = 0.438;
constexpr double kDirectDram = 0.973;

// The passes before and after a product, in trips through DRAM for each byte.
constexpr double kRepackStart = 3.22;
constexpr double kRepackPasses = 1.95;
constexpr double kTransposePasses = 2.55;
constexpr double kCachedPasses = 0.493;
constexpr double kPointwiseStart = 2;
constexpr double kReduceStart = 1.05;
constexpr double kReduceLevel = 0.0859;
constexpr double kReduceRead = 0.713;
constexpr double kReduceWrite = 1.87;
constexpr double kReduceScatter = 15.4;

}  // namespace cutlass_ops::cost
