// A CUDA call: plan, allocate, launch.
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDAGuard.h>

#include "binding/activation.h"
#include "binding/backends.h"
#include "binding/loaded_tuning.h"
#include "core/plan_cache.h"
#include "kernels/execute.h"

namespace cutlass_ops::cuda {
namespace {

Tensor empty(at::IntArrayRef shape, ScalarType dtype, at::Device device) {
  return at::detail::empty_cuda(shape, dtype, device, std::nullopt);
}

// Copies an operand whose batch has no single stride to where `source` expects it.
void gather(const Tensor& operand, const Source& source, const Tensor& workspace,
            const Tensor& result) {
  at::DimVector sizes(result.sizes()), strides(result.dim());
  std::copy_n(operand.sizes().end() - 2, 2, sizes.end() - 2);
  strides.end()[-2] = source.matrix.row_stride;
  strides.back() = source.matrix.col_stride;
  for (int64_t dim = result.dim() - 3, step = source.matrix.batch_stride; dim >= 0; --dim) {
    strides[dim] = step;
    step *= sizes[dim];
  }
  // Zeros first, for a kernel that reads K in whole vectors.
  const Tensor bytes = workspace.narrow(0, source.workspace_offset, source.bytes).zero_();
  bytes.view(operand.scalar_type()).as_strided(sizes, strides).copy_(operand);
}

void run(const Plan& plan, const Problem& problem, const Arguments& arguments, const Tensor& out,
         const Tensor& kept_inputs) {
  const at::Device device = out.device();
  Tensor workspace;
  if (plan.workspace_bytes > 0) {
    workspace = empty({plan.workspace_bytes}, at::kByte, device);
    const auto unswapped = [&](Source source) {
      if (plan.swap) source.matrix = transposed(source.matrix);
      return source;
    };
    if (problem.a.scattered)
      gather(arguments.a, unswapped(plan.swap ? plan.b : plan.a), workspace, out);
    if (problem.b.scattered)
      gather(arguments.b, unswapped(plan.swap ? plan.a : plan.b), workspace, out);
  }

  const auto read = [](const Tensor& tensor) { return const_cast<void*>(tensor.const_data_ptr()); };
  // First, since making `out` writable may move a c that shares its storage.
  void* const written = out.mutable_data_ptr();
  const auto write = [](const Tensor& own) {
    return own.defined() ? own.mutable_data_ptr() : nullptr;
  };
  const cudaError_t status =
      execute(plan, problem,
              {read(arguments.a), read(arguments.b), problem.has_c ? read(*arguments.c) : nullptr,
               written, write(kept_inputs), arguments.alpha.toDouble(),
               problem.has_c ? arguments.beta.toDouble() : 0, static_cast<char*>(write(workspace)),
               device.index(), c10::cuda::getCurrentCUDAStream(device.index())});
  if (status != cudaSuccess) {
    // Clears the error, which torch would otherwise report from its next launch.
    cudaGetLastError();
    TORCH_CHECK(false, "gemm: ", plan.kernel ? plan.kernel->name : "scaling c",
                " did not launch: ", cudaGetErrorString(status));
  }
}

const Plan& cached_plan(const Problem& problem, int index, Request request) {
  thread_local PlanCache cache(compiled_menu());
  request.tuning = loaded_tuning(index);
  return cache.select(problem, current_share(index), request);
}

}  // namespace

Ran gemm(const Arguments& arguments, at::IntArrayRef shape) {
  return gemm_into(arguments, empty(shape, arguments.result_dtype(), arguments.a.device()));
}

Ran gemm_into(const Arguments& arguments, const Tensor& out, const Plan* plan) {
  const c10::cuda::CUDAGuard guard(out.device());
  const Request request = request_of(arguments, compiled_menu());
  const Problem problem = problem_of(arguments, request, out);
  if (problem.d.scattered) {
    Ran ran = gemm(arguments, out.sizes());
    ran.result = out.copy_(ran.result);
    return ran;
  }
  if (problem.c.scattered) {
    const OptionalTensor c = arguments.c->expand_as(out).contiguous();
    return gemm_into(
        {arguments.a, arguments.b, c, arguments.alpha, arguments.beta, arguments.out_dtype,
         arguments.precision, arguments.kernel, arguments.split_k, arguments.epilogue},
        out);
  }
  if (!plan) plan = &cached_plan(problem, out.get_device(), request);
  Tensor kept_inputs;
  if (plan->fused && problem.epilogue.keeps_inputs) {
    kept_inputs = empty(out.sizes(), out.scalar_type(), out.device());
  }
  if (out.numel() > 0) run(*plan, problem, arguments, out, kept_inputs);
  return {plan->fused ? Computed{out, kept_inputs} : activation_pass(arguments, out), plan->kernel};
}

}  // namespace cutlass_ops::cuda
