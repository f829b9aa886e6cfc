// Launches the passes between a block's products.
#include <c10/cuda/CUDAGuard.h>

#include "binding/call/backends.h"
#include "binding/cuda/pass_launch.h"

namespace cutlass_ops::cuda {
namespace {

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
                  const Tensor& y, const Tensor& stream, bool gives_factors) {
  PassLaunch launch(y);
  NormForward job{norm_job(launch, norm, x, gain),
                  launch.rows(x),
                  launch.rows(residual),
                  launch.rows(stream),
                  {},
                  float(norm.scale)};
  if (gives_factors) {
    job.factors = y.mutable_data_ptr<float>();
    job.y.dtype = (stream.defined() ? job.stream : job.x).dtype;
  } else {
    job.y = launch.rows(y);
  }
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
