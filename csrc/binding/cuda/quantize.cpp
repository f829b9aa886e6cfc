#include <c10/cuda/CUDAGuard.h>

#include "binding/call/backends.h"
#include "binding/call/fusion.h"
#include "kernels/passes/passes.h"

namespace cutlass_ops::cuda {

void quantize(const std::vector<Tensor>& sources, const std::optional<std::string>& activation,
              const std::vector<std::optional<QuantizedTensors>>& results,
              const OptionalTensor& given_scales, bool in_rows) {
  const Tensor& first = sources.at(0);
  if (first.numel() == 0) return;
  QuantizeJob job{};
  if (activation) job.activation = epilogue_named("gate", *activation).activation;
  std::transform(sources.begin(), sources.end(), job.sources,
                 [](const Tensor& source) { return source.const_data_ptr(); });
  job.source_dtype = *dtype_of(first.scalar_type());
  job.rows = first.size(0);
  job.cols = first.size(1);
  for (size_t place = 0; place < results.size(); ++place) {
    if (!results[place]) continue;
    const auto& [values, scales, in_squares] = *results[place];
    job.dtype = *dtype_of(values.scalar_type());
    job.results[place / 2][place % 2] = {values.mutable_data_ptr(),
                                         given_scales ? nullptr : scales.mutable_data_ptr<float>(),
                                         in_squares};
  }
  job.given_scales = given_scales ? given_scales->const_data_ptr<float>() : nullptr;
  job.rows_per_given_scale = given_scales ? job.rows / given_scales->numel() : 0;
  job.in_rows = in_rows;
  const c10::cuda::CUDAGuard guard(first.device());
  C10_CUDA_CHECK(cutlass_ops::quantize(job, first.get_device(), c10::cuda::getCurrentCUDAStream()));
}

}  // namespace cutlass_ops::cuda
