// A CUDA call: plan, allocate, launch.
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDAGuard.h>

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
         const Device& share, const Fusion& fusion = {}) {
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
  const cudaError_t status = execute(
      plan, problem,
      {read(arguments.a), read(arguments.b), problem.has_c ? read(*arguments.c) : nullptr, written,
       arguments.alpha.toDouble(), problem.has_c ? arguments.beta.toDouble() : 0,
       static_cast<char*>(workspace.defined() ? workspace.mutable_data_ptr() : nullptr),
       device.index(), share.sm_count, c10::cuda::getCurrentCUDAStream(device.index()), fusion});
  if (status != cudaSuccess) {
    // Clears the error, which torch would otherwise report from its next launch.
    cudaGetLastError();
    TORCH_CHECK(false, "gemm: ", plan.kernel ? plan.kernel->name : "scaling c",
                " did not launch: ", cudaGetErrorString(status));
  }
}

const Plan& cached_plan(const Problem& problem, int index, const Device& share, Request request) {
  thread_local PlanCache cache(compiled_menu());
  request.tuning = loaded_tuning(index);
  return cache.select(problem, share, request);
}

// A fusing epilogue moves whole aligned vectors of contiguous rows.
bool suits_fusion(const Arguments& arguments, Direction direction) {
  const Tensor &a = arguments.a, &b = arguments.b;
  if (a.dim() != 2 || b.dim() != 2 || a.element_size() != 2 || b.size(1) % 8 != 0) return false;
  if (!arguments.has_c()) return true;
  const Tensor& c = *arguments.c;
  return c.is_contiguous() &&
         c.numel() == b.size(1) * (direction == Direction::backward ? a.size(0) : 1) &&
         c.dim() > 0 && c.size(-1) == b.size(1) &&
         reinterpret_cast<uintptr_t>(c.const_data_ptr()) % kVectorBytes == 0;
}

}  // namespace

Tensor empty_result(const Arguments& arguments, at::IntArrayRef shape) {
  return empty(shape, arguments.result_dtype(), arguments.a.device());
}

const Kernel* gemm_into(const Arguments& arguments, const Tensor& out, const Plan* plan) {
  const c10::cuda::CUDAGuard guard(out.device());
  const Request request = request_of(arguments, compiled_menu());
  const Problem problem = problem_of(arguments, request, out);
  if (problem.d.scattered) {
    const Tensor result = empty_result(arguments, out.sizes());
    const Kernel* kernel = gemm_into(arguments, result);
    out.copy_(result);
    return kernel;
  }
  if (problem.c.scattered) {
    const OptionalTensor c = arguments.c->expand_as(out).contiguous();
    return gemm_into(
        {arguments.a, arguments.b, c, arguments.alpha, arguments.beta, arguments.out_dtype,
         arguments.precision, arguments.kernel, arguments.split_k},
        out);
  }
  const Device& share = current_share(out.get_device());
  if (!plan) plan = &cached_plan(problem, out.get_device(), share, request);
  if (out.numel() > 0) run(*plan, problem, arguments, out, share);
  return plan->kernel;
}

std::optional<Fused> gemm_fused(const Arguments& arguments, Activation activation,
                                Direction direction, bool keep_inputs) {
  const c10::SymDimVector shape = result_shape(arguments);
  if (!suits_fusion(arguments, direction)) return std::nullopt;
  const c10::cuda::CUDAGuard guard(arguments.a.device());
  Fused fused{empty_result(arguments, C10_AS_INTARRAYREF_SLOW(shape))};
  Request request = request_of(arguments, compiled_menu());
  request.fusion = direction;
  const Problem problem = problem_of(arguments, request, fused.result);
  const Device& share = current_share(arguments.a.get_device());
  const Plan& plan = cached_plan(problem, arguments.a.get_device(), share, request);
  if (!plan.can_fuse(direction)) return std::nullopt;
  if (keep_inputs) fused.inputs = empty_result(arguments, fused.result.sizes());
  run(plan, problem, arguments, fused.result, share,
      {activation, keep_inputs ? fused.inputs.mutable_data_ptr() : nullptr});
  return fused;
}

}  // namespace cutlass_ops::cuda
