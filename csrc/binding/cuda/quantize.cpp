#include "kernels/passes/quantize.h"

#include "binding/call/backends.h"
#include "binding/call/fusion.h"
#include "binding/cuda/pass_launch.h"

namespace cutlass_ops::cuda {

void quantize(const std::vector<Tensor>& sources, const std::optional<std::string>& activation,
              const std::vector<std::optional<QuantizedTensors>>& results,
              const OptionalTensor& given_scales, bool in_rows, const Weighting& weighting) {
  const auto& [picks, factors, gain, gain_offset] = weighting;
  const Tensor& first = sources.at(0);
  QuantizeJob job{};
  job.rows = picks.value_or(first).size(0);
  job.cols = first.size(1);
  if (job.rows == 0 || job.cols == 0) return;
  if (activation) job.activation = epilogue_named("gate", *activation).activation;
  for (size_t i = 0; i < sources.size(); ++i) job.sources[i] = view_at(sources[i]);
  for (size_t place = 0; place < results.size(); ++place) {
    if (!results[place]) continue;
    const auto& [values, scales, blocks, row, col] = *results[place];
    job.dtype = *dtype_of(values.scalar_type());
    Quantized& own = job.results[place / 2][place % 2];
    own = {view_at(values, row, col).data, given_scales ? job.cols : values.stride(0)};
    if (given_scales) continue;
    own.blocks = Blocks(blocks);
    const View of_scales =
        view_at(scales, own.blocks == Blocks::squares ? row / kScaleBlock : row, col / kScaleBlock);
    own.scales = static_cast<float*>(of_scales.data);
    own.scale_row_stride = of_scales.row_stride, own.scale_col_stride = of_scales.col_stride;
  }
  PassLaunch launch(first);
  job.picks = data_of<int32_t>(picks), job.factors = data_of<float>(factors);
  job.gain = launch.rows(gain.value_or(Tensor())), job.gain_offset = gain_offset;
  job.given_scales = data_of<float>(given_scales);
  job.rows_per_given_scale = given_scales ? job.rows / given_scales->numel() : 0;
  job.in_rows = in_rows;
  C10_CUDA_CHECK(cutlass_ops::quantize(job, launch.device, launch.stream));
}

}  // namespace cutlass_ops::cuda
