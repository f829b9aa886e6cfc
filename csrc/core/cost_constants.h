// The constants of the cost model, fitted on an H100 to the times of every plan of random shapes
// by tools/fit_costs.py. Starts are in microseconds, and other times in cycles.
#pragma once

namespace cutlass_ops::cost {

// Memory. Costs are relative to reading a byte once from an aligned line.
constexpr double kL2Share = 0.304;        // of L2, that keeps an operand between waves
constexpr double kL2BytesPerCycle = 252;  // for each SM, with all of them reading
constexpr double kUnfairness = 0.0333;
constexpr double kWgmmaUnfairness = 0.0173;
constexpr double kMerged = 0.213;
constexpr double kMergedOffLine = 0.099;
constexpr double kMulticastGain = 1.32;
constexpr double kQueueOffLine = 0.00309;
constexpr double kMergedRun = 40;
constexpr double kRereadCost = 0.455;
constexpr double kWriteCost = 1.04;
constexpr double kOffLineCost = 2.68;
constexpr double kOffSectorCost = 3.36;
constexpr double kScatteredBytes = 270;
constexpr double kShortLineBytes = 194;

// wgmma main loops.
constexpr double kWgmmaStart = 1.24;
constexpr double kFullStart = 0.237;
constexpr double kFullShare = 0.0152;
constexpr double kLargeClusterStart = 0.25;
constexpr double kStraddle = 1.56;
constexpr double kClusterStart = 0.106;
constexpr double kWgmmaScale = 0.208;
constexpr double kSmBytesPerCycle = 118;
constexpr double kTmaLine = 3.78;
constexpr double kRegisterFed = 2.8;
constexpr double kFirstStep = 1.88;
constexpr double kWgmmaDram = 0.959;
constexpr double kStepLatency = 4380;
constexpr double kLockstep = 0.00258;
constexpr double kQueue = 0.00099;
constexpr double kL2Slices = 5.53;
constexpr double kWgmmaL2 = 0.739;
constexpr double kDrift = 0.0255;
constexpr double kDriftSteps = 845;
constexpr double kMathEnergy = 0.229;
constexpr double kL2Energy = 0.00366;
constexpr double kSharedEnergy = 0.00268;
constexpr double kIdleEnergy = 0.357;
constexpr double kDramEnergy = 0.185;
constexpr double kExposedMath = 0.0166;
constexpr double kBurstyWrites = 0.25;
constexpr double kStreamKStart = 15500;
constexpr double kStreamKByte = 0.107;
constexpr double kOutOfStep = 0.18;

// wgmma epilogues: a tile, and a patch by each way out and each way that c comes in.
constexpr double kWgmmaTile = 873;
constexpr double kPatchPlain = 839;
constexpr double kPatchRolled = 1360;
constexpr double kPatchTma = 123;
constexpr double kPatchOffLine = 96.3;
constexpr double kPatchAlignedRows = 3130;
constexpr double kFewRegisters = 1.36;
constexpr double kShortRing = 1.35;
constexpr double kPatchRows = 2310;
constexpr double kPatchColumns = 1520;
constexpr double kPatchElements = 4690;
constexpr double kFetchAsync = 1860;
constexpr double kFetchRows = 4340;
constexpr double kFetchElements = 11900;
constexpr double kNarrowPatch = 0.688;  // the least share of a patch's time
constexpr double kCooperativePatch = 1.44;
constexpr double kHiddenStore = 1;

struct TiledCosts {
  double start, block, step;
  double alone, store_alone;  // how much slower a block is with no other to hide its latency
  double store;               // for each element, and relative to that:
  double idle_share, scatter, with_c;
  double dram, l2;
  double by_elements;
  double full_start, full;  // the added start once this share of the GPU's room is taken
};
constexpr TiledCosts kMma{0.394, 6770, 87.3, 1.22, 0.938,   0.353, 0.263,
                          4.51,  3.15, 1.01, 1.7,  0.00096, 1.67,  0.472};
constexpr TiledCosts kSimt{0.445, 1240, 191,   1.17,  1.75,     0.387, 0.403,
                           1.91,  3.13, 0.817, 0.721, 0.000997, 0.732, 0.635};
constexpr TiledCosts kSliced{0.182, 4110, 111,   0.881, 0.454,  0.34, 0.345,
                             2.65,  3.32, 0.679, 0.881, 0.0319, 1.13, 0.645};
constexpr TiledCosts kDmma{0.704, 781,  52.7, 2.17, 3.98,   0.0582, 2.86,
                           7.52,  2.81, 1.02, 1.87, 0.0205, 3.72,   2.1};

struct StagedCosts {
  double start, block, step, step_latency;
  double copy, copy_alone, store_copy;  // for each vector
  double read, by_size, sum, with_c, alone;
  double dram, run_gap, few_blocks, setup, meet;
  double full_start, full;
};
constexpr StagedCosts kPackedSimt{1.37, 67.6, 68.9, 57.1,  0.677, 3.72, 0.601, 1.45, 0.269, 3.03,
                                  9.34, 11.1, 0.79, 0.209, 0.337, 42.7, 0.05,  1.1,  0.261};
constexpr StagedCosts kPackedMma{1.6, 31.7, 56.9, 29.9, 0.939, 1.65, 0.93, 2.88,  1,    2.58,
                                 9.3, 13.9, 0.38, 4.92, 0.3,   30.3, 0.05, 0.843, 0.182};
constexpr StagedCosts kStreamingSimt{0.192, 483,    217,    298,  0.336, 0.0619, 1,
                                     1.14,  0.0496, 10.4,   1.02, 23.2,  0.967,  0.0885,
                                     0.135, 832,    0.0822, 1.43, 0.626};
constexpr StagedCosts kStreamingMma{1.08,   152,  66.7,  446,   0.552, 0.399, 1,
                                    2.39,   1,    0.742, 0.868, 20.7,  0.731, 0.458,
                                    0.0485, 1750, 1.44,  0.347, 0.4};

constexpr double kDirectStart = 1.07;
constexpr double kDirectWarp = 50.9;
constexpr double kDirectRound = 28.9;
constexpr double kDirectLine = 0.76;
constexpr double kDirectLatency = 12.8;
constexpr double kDirectRoundLatency = 6.73;
constexpr double kDirectLineLatency = 0.946;
constexpr double kDirectShuffle = 131;
constexpr double kDirectFullStart = 0.407;
constexpr double kDirectFullWarps = 2.88;
constexpr double kDirectMiss = 1890;
constexpr double kDirectCached = 0.321;
constexpr double kDirectDram = 1.1;

// The passes before and after a product, in trips through DRAM for each byte.
constexpr double kRepackStart = 3.66;
constexpr double kRepackPasses = 1.76;
constexpr double kTransposePasses = 2.6;
constexpr double kCachedPasses = 0.405;
constexpr double kPointwiseStart = 2;
constexpr double kReduceStart = 1.38;
constexpr double kReduceLevel = 0.0697;
constexpr double kReduceRead = 0.672;
constexpr double kReduceWrite = 2.08;
constexpr double kReduceScatter = 22.2;

}  // namespace cutlass_ops::cost
