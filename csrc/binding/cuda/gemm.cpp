// A CUDA call: plan, allocate, launch.
#include <ATen/cuda/EmptyTensor.h>
#include <ATen/ops/arange.h>
#include <c10/cuda/CUDAGuard.h>

#include "binding/call/backends.h"
#include "binding/call/fusion.h"
#include "binding/call/loaded_tuning.h"
#include "binding/call/scales.h"
#include "binding/call/settings.h"
#include "core/families/family.h"
#include "core/plan_cache.h"
#include "kernels/execute.h"
#include "kernels/passes/passes.h"

namespace cutlass_ops::cuda {
namespace {

Tensor empty(at::IntArrayRef shape, ScalarType dtype, at::Device device) {
  return at::detail::empty_cuda(shape, dtype, device, std::nullopt);
}

void* read(const Tensor& tensor) { return const_cast<void*>(tensor.const_data_ptr()); }

View view_of(const Tensor& tensor) {
  const Matrix own = matrix_of(tensor);
  return {read(tensor), own.row_stride, own.col_stride, own.batch_stride, own.dtype};
}

// The elements of `tensor`, as `matrix` lays them out in `memory`. They are those of the batch of
// `result`, less the dimensions that the tensor is shared by.
Tensor laid_out(const Tensor& memory, const Matrix& matrix, const Problem& problem,
                const Tensor& result, const Tensor& tensor, Folding::Role lacks) {
  at::DimVector sizes(result.sizes()), strides(result.dim());
  int64_t steps[] = {matrix.batch_stride, matrix.row_stride, matrix.col_stride};
  for (int dim = 0; dim < result.dim(); ++dim) {
    const Folding::Role role = problem.folding.role_of(dim);
    int64_t& size = sizes.rbegin()[dim];
    if (role == Folding::batch ? matrix.batch_stride == 0 : role == lacks) {
      size = dim < 2 ? tensor.size(-1 - dim) : 1;
    }
    strides.rbegin()[dim] = steps[role];
    steps[role] *= size;
  }
  return memory.as_strided(sizes, strides);
}

// Fills a view from `laid_out`, which keeps one of what `tensor` has expanded.
const Tensor& gather(const Tensor& view, Tensor tensor) {
  for (int dim = -tensor.dim(); dim < 0; ++dim) {
    if (tensor.size(dim) > view.size(dim)) tensor = tensor.narrow(dim, 0, 1);
  }
  return view.copy_(tensor);
}

void run(const Plan& plan, const Problem& problem, const Arguments& arguments, const Tensor& out,
         Extras extras = {}) {
  if (out.numel() == 0) return;
  if (problem.bounded == Bounded::in_k && plan.bounded == Bounded::no && problem.k > 0) {
    // A plan that takes all of K must not meet what lies past the bound.
    const Tensor is_past = at::arange(problem.k, arguments.bound->options()).ge(*arguments.bound);
    gemm_into({arguments.a.masked_fill(is_past, 0),
               arguments.b,
               arguments.c,
               arguments.alpha,
               arguments.beta,
               arguments.out_dtype,
               {},
               arguments.kernel},
              out);
    return;
  }
  const at::Device device = out.device();
  Tensor workspace;
  if (plan.workspace_bytes > 0) {
    workspace = empty({plan.workspace_bytes}, at::kByte, device);
    const auto gather_operand = [&](const Tensor& operand, Source source, Folding::Role lacks) {
      const Tensor bytes = workspace.narrow(0, source.workspace_offset, source.bytes);
      if (plan.padded_k != problem.k) bytes.zero_();
      const Matrix matrix = plan.swap ? transposed(source.matrix) : source.matrix;
      gather(laid_out(bytes.view(operand.scalar_type()), matrix, problem, out, operand, lacks),
             operand);
    };
    if (problem.a.scattered) gather_operand(arguments.a, plan.callers_a(), Folding::cols);
    if (problem.b.scattered) gather_operand(arguments.b, plan.callers_b(), Folding::rows);
  }
  const auto stand_in = [&](const Tensor& tensor, const Matrix& matrix) {
    const Tensor memory = empty({out.numel()}, tensor.scalar_type(), device);
    return laid_out(memory, matrix, problem, out, tensor, Folding::batch);
  };
  const Tensor gathered_c =
      problem.c.scattered ? gather(stand_in(*arguments.c, problem.c), *arguments.c) : Tensor();
  const Tensor own_d = problem.d.scattered ? stand_in(out, problem.d) : Tensor();

  // First, since making `out` writable may move a c that shares its storage.
  void* const written = (own_d.defined() ? own_d : out).mutable_data_ptr();
  void* const c = problem.has_c && arguments.has_c()
                      ? read(gathered_c.defined() ? gathered_c : *arguments.c)
                      : nullptr;
  const Tensor offsets = arguments.offsets ? arguments.offsets->contiguous() : Tensor();
  const Tensor rows = arguments.rows_of_a ? arguments.rows_of_a->contiguous() : Tensor();
  if (offsets.defined()) extras.offsets = offsets.const_data_ptr<int32_t>();
  if (arguments.bound) extras.bound = arguments.bound->const_data_ptr<int32_t>();
  if (rows.defined()) extras.rows_of_a = rows.const_data_ptr<int32_t>();
  if (arguments.scaled) {
    extras.a_scales = ScaleMatrix::of_a(arguments).in_memory();
    extras.b_scales = ScaleMatrix::of_b(arguments).in_memory();
    // Only the widest tile has fast sums.
    extras.fast_sums = arguments.scaled->fast_sums && !settings::is_batch_invariant();
  }
  const cudaError_t status =
      execute(plan, problem,
              {read(arguments.a), read(arguments.b), c, written, extras, arguments.alpha.toDouble(),
               problem.has_c ? arguments.beta.toDouble() : 0,
               workspace.defined() ? static_cast<char*>(workspace.mutable_data_ptr()) : nullptr,
               device.index(), c10::cuda::getCurrentCUDAStream(device.index())});
  if (status != cudaSuccess) {
    // Clears the error, which torch would otherwise report from its next launch.
    cudaGetLastError();
    TORCH_CHECK(false, "gemm: ", plan.kernel ? plan.kernel->name : "scaling c",
                " did not launch: ", cudaGetErrorString(status));
  }
  if (own_d.defined()) out.copy_(own_d);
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
  if (!plan) plan = &cached_plan(problem, out.get_device(), request);
  run(*plan, problem, arguments, out);
  return {out, plan->kernel};
}

bool add_in_place(const Arguments& arguments, const Tensor& out) {
  const c10::cuda::CUDAGuard guard(out.device());
  const Request request = request_of(arguments, compiled_menu());
  const Problem problem = problem_of(arguments, request, out);
  const Plan& plan = cached_plan(problem, out.get_device(), request);
  if (!plan.kernel || plan.bounded != problem.bounded ||
      !plan.kernel->family->can_add_in_place(plan, problem))
    return false;
  Extras extras;
  extras.adds_in_place = true;
  run(plan, problem, arguments, out, extras);
  return true;
}

RanFused fuse_into(const Arguments& arguments, at::TensorList given, const Plan* plan,
                   bool discards_result) {
  const Fusion& fusion = *arguments.fusion;
  const Tensor& out = given[0];
  const c10::cuda::CUDAGuard guard(out.device());
  const Request request = request_of(arguments, compiled_menu());
  const Problem problem = problem_of(arguments, request, out);
  if (!plan) plan = &cached_plan(problem, out.get_device(), request);
  if (!plan->fused) {
    if (discards_result || problem.gathers_a || !fusion.low_rank.empty() ||
        problem.segments.count > problem.epilogue.accumulators())
      return {*plan};
    run(*plan, unfused(problem), arguments, out);
    return {*plan, {out}};
  }

  Fused fused;
  std::transform(fusion.a.begin(), fusion.a.end(), fused.a, view_of);
  std::transform(fusion.b.begin(), fusion.b.end(), fused.b, view_of);
  std::transform(fusion.low_rank.begin(), fusion.low_rank.end(), fused.low_rank, view_of);
  std::transform(fusion.inputs.begin(), fusion.inputs.end(), fused.inputs, view_of);
  std::copy(fusion.scalars.begin(), fusion.scalars.end(), fused.scalars);
  const auto& fields = problem.epilogue.spec().outputs;
  Tensors outputs(given.begin(), given.end());
  outputs.resize(fields.size());
  for (size_t place = 1; place < fields.size(); ++place) {
    const Field kind = fields[place].kind;
    Tensor& output = outputs[place];
    if (kind == Field::row_sum || kind == Field::tile) {
      const int64_t parts =
          ceil_div(problem.n, kind == Field::tile ? plan->tile.n : kSummedColumns);
      output = empty({parts, round_up(problem.m, kVectorBytes / sizeof(float))}, at::kFloat,
                     out.device());
    } else if (!is_stored(fields[place], problem.epilogue)) {
      continue;
    } else if (!output.defined()) {
      output = empty(out.sizes(), out.scalar_type(), out.device());
    }
    fused.outputs[place] = {output.mutable_data_ptr(), output.stride(-2), 1, 0,
                            *dtype_of(output.scalar_type())};
  }
  Extras extras{&fused};
  extras.discards_result = discards_result;
  run(*plan, problem, arguments, out, extras);

  for (size_t place = 1; place < fields.size(); ++place) {
    if (fields[place].kind != Field::row_sum) continue;
    const Tensor partials = std::exchange(
        outputs[place], empty(out.sizes().slice(0, out.dim() - 1), at::kFloat, out.device()));
    C10_CUDA_CHECK(add_up_rows(fused.outputs[place], partials.size(0), problem.m,
                               outputs[place].mutable_data_ptr<float>(), out.get_device(),
                               c10::cuda::getCurrentCUDAStream()));
  }
  outputs.erase(std::remove_if(outputs.begin(), outputs.end(),
                               [](const Tensor& own) { return !own.defined(); }),
                outputs.end());
  return {*plan, outputs};
}

}  // namespace cutlass_ops::cuda
