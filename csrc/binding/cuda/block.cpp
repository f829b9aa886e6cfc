// Launches the passes between a block's products. A tensor that they cannot read is copied.
#include <c10/cuda/CUDAGuard.h>

#include "binding/call/backends.h"
#include "kernels/passes/block.h"

namespace cutlass_ops::cuda {
namespace {

class PassLaunch {
 public:
  explicit PassLaunch(const Tensor& result)
      : guard_(result.device()), device(result.get_device()) {}

  View rows(const Tensor& given) {
    if (!given.defined()) return {};
    const Tensor& tensor =
        readable(given.is_contiguous() ? given : given.reshape({-1, given.size(-1)}));
    return {const_cast<void*>(tensor.const_data_ptr()),
            tensor.is_contiguous() ? tensor.size(-1) : tensor.stride(0), 1, 0,
            *dtype_of(tensor.scalar_type())};
  }

  // From its head `first` on.
  HeadsView heads(const Tensor& given, int64_t first = 0) {
    if (!given.defined()) return {};
    const Tensor& tensor = readable(given);
    const auto stride = [&](int dim) { return tensor.size(dim) == 1 ? 0 : tensor.stride(dim); };
    char* const data = static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
    return {data + first * stride(2) * tensor.element_size(), stride(0), stride(1), stride(2),
            *dtype_of(tensor.scalar_type())};
  }

  // For the gradient of a gain, if that is wanted.
  PartialSums partials(const Tensor& dgain, int count) {
    if (!dgain.defined()) return {};
    kept_.push_back(dgain.new_empty({count, dgain.size(0)}, at::kFloat));
    return {kept_.back().mutable_data_ptr<float>(), count, rows(dgain)};
  }

 private:
  const Tensor& readable(const Tensor& tensor) {
    bool suits = tensor.stride(-1) == 1 && address_of(tensor) % kVectorBytes == 0;
    for (int dim = 0; dim + 1 < tensor.dim(); ++dim)
      suits &=
          tensor.size(dim) == 1 || tensor.stride(dim) * tensor.element_size() % kVectorBytes == 0;
    return kept_.emplace_back(suits ? tensor : tensor.clone(at::MemoryFormat::Contiguous));
  }

  const c10::cuda::CUDAGuard guard_;
  c10::SmallVector<Tensor, 20> kept_;

 public:
  const int device;
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
};

NormJob norm_job(PassLaunch& launch, const Norm& norm, const Tensor& x, const Tensor& gain) {
  return {x.numel() / x.size(-1), int(x.size(-1)),    launch.rows(gain),
          float(norm.eps),        float(norm.offset), norm.centers};
}

// `whole` has the heads of all parts.
HeadsJob heads_job(PassLaunch& launch, const Heads& heads, const HeadsTensors& given,
                   const Tensor& whole) {
  TORCH_CHECK(whole.numel() / whole.size(3) < INT32_MAX,
              "RoPE takes fewer than 2^31 heads in all, not ", whole.sizes());
  HeadsJob job{{},
               int(whole.size(0)),
               int(whole.size(1)),
               int(whole.size(3)),
               int(heads.rotary_width),
               launch.heads(given.cos),
               launch.heads(given.sin),
               heads.is_interleaved,
               given.cos.defined() && given.cos.size(3) < heads.rotary_width,
               false,
               float(heads.eps),
               float(heads.offset)};
  for (size_t i = 0; i < heads.size(); ++i) {
    job.parts[i] = {int(heads.counts[i]), heads.has(i, Heads::kNormalizes),
                    heads.has(i, Heads::kRotates)};
    job.parts[i].gain = launch.rows(given.gains[i]);
  }
  return job;
}

}  // namespace

bool has_block_passes(int index) {
  static std::atomic<int> verdicts[C10_COMPILE_TIME_MAX_GPUS];  // 0 until it is known
  if (index < 0 || index >= c10::cuda::device_count()) return false;
  if (verdicts[index] == 0) {
    const c10::cuda::CUDAGuard guard(index);
    verdicts[index] = cutlass_ops::has_block_passes() ? 1 : -1;
  }
  return verdicts[index] > 0;
}

void norm_forward(const Norm& norm, const Tensor& x, const Tensor& gain, const Tensor& residual,
                  const Tensor& y, const Tensor& stream) {
  PassLaunch launch(y);
  const NormForward job{norm_job(launch, norm, x, gain),
                        launch.rows(x),
                        launch.rows(residual),
                        launch.rows(stream),
                        launch.rows(y),
                        float(norm.scale)};
  C10_CUDA_CHECK(normalize(job, launch.device, launch.stream));
}

void norm_backward(const Norm& norm, const NormGrads& given, const Tensor& dx,
                   const Tensor& dbranch, const Tensor& dgain) {
  PassLaunch launch(given.x);
  NormBackward job{norm_job(launch, norm, given.x, given.gain),
                   launch.rows(given.x),
                   launch.rows(given.dy),
                   launch.rows(given.dstream),
                   launch.rows(dx),
                   launch.rows(dbranch),
                   float(norm.scale)};
  const PartialSums sums = launch.partials(dgain, partial_rows(job));
  job.partials = sums.partials;
  C10_CUDA_CHECK(normalize(job, launch.device, launch.stream));
  C10_CUDA_CHECK(add_partial_sums({sums}, job.cols, launch.device, launch.stream));
}

void heads_forward(const Heads& heads, const HeadsTensors& given, at::TensorList results) {
  PassLaunch launch(given.x);
  HeadsJob job = heads_job(launch, heads, given, given.x);
  for (size_t i = 0; i < heads.size(); ++i) {
    job.parts[i].heads *= results[i].defined();
    job.parts[i].from = launch.heads(given.x, heads.first_of(i));
    job.parts[i].to = launch.heads(results[i]);
  }
  C10_CUDA_CHECK(prepare_heads(job, launch.device, launch.stream));
}

void heads_backward(const Heads& heads, const HeadsTensors& given, at::TensorList grads,
                    const Tensor& dx, at::TensorList dgains) {
  PassLaunch launch(dx);
  HeadsJob job = heads_job(launch, heads, given, dx);
  job.is_backward = true;
  PartialSums sums[kMaxSegments];
  for (size_t i = 0; i < heads.size(); ++i) {
    HeadsPart& part = job.parts[i];
    part.from = launch.heads(grads[i]);
    part.to = launch.heads(dx, heads.first_of(i));
    if (part.normalizes) part.x = launch.heads(given.x, heads.first_of(i));
    sums[i] = launch.partials(dgains[i], partial_rows(job, part));
    part.partials = sums[i].partials;
  }
  C10_CUDA_CHECK(prepare_heads(job, launch.device, launch.stream));
  C10_CUDA_CHECK(add_partial_sums(sums, job.width, launch.device, launch.stream));
}

}  // namespace cutlass_ops::cuda
