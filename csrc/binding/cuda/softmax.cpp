// The passes of a head. Its Python op has checked and laid out the tensors.
#include "binding/call/backends.h"
#include "binding/cuda/pass_launch.h"
#include "kernels/passes/divergence.h"
#include "kernels/passes/passes.h"

namespace cutlass_ops::cuda {

Tensors exponentiate(const Arguments& arguments, const OptionalTensor& given_terms,
                     const OptionalTensor& row_grads, float smoothing, float z_loss) {
  const int64_t m = arguments.a.size(0), n = arguments.b.size(1);
  if (given_terms) {
    check_out(arguments, *given_terms);
  } else {
    result_shape(arguments);
  }
  // Terms that are discarded need a layout all the same, so their rows overlap.
  constexpr int64_t kPitch = kCacheLineBytes / 2;
  const Tensor terms =
      given_terms ? *given_terms
                  : arguments.a.new_empty({m * kPitch + n}).as_strided({m, n}, {kPitch, 1});
  const auto [plan, outputs] = fuse_into(arguments, terms, nullptr, !given_terms);
  if (!plan.fused) return {};
  const auto& [epilogue, a, b, inputs, scalars, low_rank] = *arguments.fusion;
  const bool has_statistics = outputs.size() > 3;
  const Tensor values = inputs[1].new_empty({has_statistics ? 5 : 1, m}),
               factors = inputs[1].new_empty({m});
  Softmax job{view_at(terms),
              view_at(outputs[1]),
              view_at(outputs[2]),
              int(m),
              int(n),
              plan.tile.n,
              inputs[0].const_data_ptr<int64_t>(),
              inputs[1].const_data_ptr<float>(),
              data_of<float>(row_grads),
              values.mutable_data_ptr<float>(),
              factors.mutable_data_ptr<float>(),
              float(scalars[0]),
              float(scalars[1]),
              smoothing,
              z_loss,
              given_terms.has_value(),
              arguments.bound ? arguments.bound->const_data_ptr<int32_t>() : nullptr};
  if (has_statistics)
    job.rivals = view_at(outputs[3]), job.moments = view_at(outputs[4]),
    job.totals = view_at(outputs[5]);
  const PassLaunch launch(terms);
  C10_CUDA_CHECK(finish_softmax(job, launch.device, launch.stream));
  return {values, factors};
}

Tensor diverge(const Tensor& student, const Tensor& teacher, const std::array<float, 5>& form,
               const OptionalTensor& bound, const OptionalTensor& row_grads,
               const OptionalTensor& gradient) {
  const int rows = student.size(0);
  const Tensor values = student.new_empty({2, rows});
  float* const losses = values.mutable_data_ptr<float>();
  const Divergence job{{view_at(student), form[0], form[1]},
                       {view_at(teacher), form[2], form[3]},
                       form[4],
                       rows,
                       int(student.size(1)),
                       data_of<int32_t>(bound),
                       data_of<float>(row_grads),
                       gradient ? view_at(*gradient) : View{},
                       losses,
                       losses + rows};
  const PassLaunch launch(student);
  C10_CUDA_CHECK(cutlass_ops::diverge(job, launch.device, launch.stream));
  return values;
}

Tensor without_ignored(const Tensor& x, const Tensor& targets, int64_t ignore_index) {
  const Tensor rows = x.contiguous(), copy = x.new_empty(x.sizes());
  if (copy.numel() == 0) return copy;
  const IgnoredRows job{static_cast<const uint16_t*>(rows.const_data_ptr()),
                        static_cast<uint16_t*>(copy.mutable_data_ptr()),
                        copy.size(0),
                        copy.size(1) * copy.element_size() / 2,
                        targets.const_data_ptr<int64_t>(),
                        targets.stride(0),
                        ignore_index};
  const PassLaunch launch(x);
  C10_CUDA_CHECK(clear_ignored(job, launch.device, launch.stream));
  return copy;
}

void balance_terms(const Tensor& terms, const Tensor& factors, const Tensor& row_grads,
                   const OptionalTensor& products) {
  if (terms.numel() == 0) return;
  const TermBalance job{view_at(terms),
                        terms.size(0),
                        terms.size(1),
                        factors.const_data_ptr<float>(),
                        row_grads.const_data_ptr<float>(),
                        products ? products->mutable_data_ptr<float>() : nullptr};
  const PassLaunch launch(terms);
  C10_CUDA_CHECK(cutlass_ops::balance_terms(job, launch.device, launch.stream));
}

}  // namespace cutlass_ops::cuda
