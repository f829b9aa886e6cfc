// Adds parallel split-K to a CUTLASS TMA mainloop, for the ping-pong kernel too.
#pragma once

#include "cute/tensor.hpp"

namespace cutlass_ops::sm90 {

// The kernel sees a batch of matrices one slice deep; the tensor maps describe the real operands.
// TMA fills what the last slice reads past K with zeros.
template <class Mainloop>
struct SlicedMainloop : Mainloop {
  struct Params : Mainloop::Params {
    cutlass::FastDivmod slices;
    int tiles_between_slices, tiles_between_steps;
  };

  struct Steps {
    int tile, stride;
    __device__ int operator*() const { return tile; }
    __device__ void operator++() { tile += stride; }
  };

  template <class Inputs, class Coord, class KTileIterator>
  __device__ __forceinline__ void load(const Params& params,
                                       typename Mainloop::MainloopPipeline pipeline,
                                       typename Mainloop::PipelineState state, const Inputs& inputs,
                                       const Coord& coord, KTileIterator k_tile, int k_tile_count,
                                       int lane, uint32_t rank_in_cluster,
                                       typename Mainloop::TensorStorage& storage) {
    int matrix, slice;
    params.slices(matrix, slice, cute::get<3>(coord));
    const int first = slice * params.tiles_between_slices + *k_tile * params.tiles_between_steps;
    Mainloop::load(params, pipeline, state, inputs, cute::replace<3>(coord, matrix),
                   Steps{first, params.tiles_between_steps}, k_tile_count, lane, rank_in_cluster,
                   storage);
  }
};

}  // namespace cutlass_ops::sm90
