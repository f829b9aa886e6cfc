#include "kernels/execute.h"

#include <optional>
#include <utility>

#include "kernels/passes/passes.h"
#include "kernels/tile_counters.h"

namespace cutlass_ops {
namespace {

View view_of(const Matrix& matrix, void* data) {
  return {data, matrix.row_stride, matrix.col_stride, matrix.batch_stride, matrix.dtype};
}

View view_of(const Source& source, void* in_place, const Call& call) {
  return view_of(source.matrix,
                 source.in_workspace() ? call.workspace + source.workspace_offset : in_place);
}

RepackJob repack_job(const Source& source, Layout layout, const Matrix& original, void* data,
                     int64_t batch, int64_t rows, int64_t cols, const Call& call) {
  if (!source.in_workspace() || original.scattered) return {};
  RepackJob job{view_of(original, data), view_of(source, data, call),
                original.batch_stride ? batch : 1, rows, cols};
  if (layout == Layout::col) {
    job.source = transposed(job.source);
    job.target = transposed(job.target);
    std::swap(job.rows, job.cols);
  }
  job.padded_rows = source.bytes / (job.batch * job.target.row_stride * size_of(original.dtype));
  return job;
}

// A reduction of no slices writes zeros. Unlike a memset, it overlaps the launches around it.
cudaError_t zero_flags(Launch launch) {
  launch.batch = launch.m = 1;
  launch.n = launch.stream_k.flag_bytes(launch.cluster.size()) / sizeof(float);
  launch.slices = 0;
  launch.out = {{launch.scratch, 0, 1, 0, DType::f32}, {}};
  return reduce(launch, {});
}

// Along the rows or the columns of `partials`, whichever are contiguous.
cudaError_t reduce_in_order(Launch launch, const View& partials) {
  if (partials.col_stride == 1) return reduce(launch, partials);
  std::swap(launch.m, launch.n);
  launch.out.d = transposed(launch.out.d);
  launch.out.c = transposed(launch.out.c);
  return reduce(launch, transposed(partials));
}

cudaError_t execute_pass(const Plan& plan, const Problem& seen, const Call& call) {
  const Output out{view_of(seen.d, call.d), view_of(seen.c, seen.has_c ? call.c : nullptr),
                   call.alpha, call.beta};
  Launch launch{seen,
                plan,
                seen.epilogue,
                seen.segments,
                view_of(plan.a, call.a, call),
                view_of(plan.b, call.b, call),
                out};
  launch.k = plan.passes > 1 ? seen.k : plan.padded_k;
  launch.unpadded_k = seen.k;
  launch.extras = call.extras;
  if (plan.bounded == Bounded::no) launch.extras.bound = nullptr;
  launch.scratch = call.workspace + plan.scratch.workspace_offset;
  std::optional<TileCounter> counter;
  if (plan.drawn) launch.tile_counter = counter.emplace(call.device, call.stream).get();
  launch.device = call.device;
  launch.stream = call.stream;
  if (!plan.kernel) {
    launch.a.dtype = seen.dtype();
    launch.slices = 0;
    launch.out.alpha = 0;
    return reduce(launch, {});
  }

  const Kernel& kernel = *plan.kernel;
  const RepackJob jobs[] = {
      repack_job(plan.a, kernel.layout_a, seen.a, call.a, seen.batch, seen.m, seen.k, call),
      repack_job(plan.b, kernel.layout_b, seen.b, call.b, seen.batch, seen.k, seen.n, call)};
  if (auto error = repack(jobs, call.device, call.stream)) return error;

  if (plan.stream_k.tiles > 0) {
    if (auto error = zero_flags(launch)) return error;
  }

  if (seen.is_scaled() && seen.grouped == Grouped::in_k) {
    if (auto error = copy_edges(launch)) return error;
  }

  const Launcher launcher = launcher_at(&kernel - compiled_menu().kernels.data());
  const View partials = view_of(plan.partials, nullptr, call);
  if (partials.data) launch.out = {partials, {}};
  if (auto error = launcher(launch)) return error;
  launch.out = out;
  if (plan.triangular && plan.mirrored) return mirror(launch, partials);
  if (partials.data) {
    if (auto error = reduce_in_order(launch, partials)) return error;
  }
  return plan.mirrored ? mirror(launch, {}) : cudaSuccess;
}

}  // namespace

cudaError_t execute(const Plan& plan, const Problem& problem, Call call) {
  Problem seen = plan.seen(problem);
  if (plan.swap) std::swap(call.a, call.b), std::swap(call.extras.a_scales, call.extras.b_scales);
  for (int passes = plan.passes; passes > 1; --passes) {
    const int64_t rest = seen.k - plan.padded_k, bytes = plan.padded_k * size_of(seen.dtype());
    seen.k = plan.padded_k;
    if (auto error = execute_pass(plan, seen, call)) return error;
    seen = accumulating(seen, rest);
    call.a = static_cast<char*>(call.a) + bytes * seen.a.col_stride;
    call.b = static_cast<char*>(call.b) + bytes * seen.b.row_stride;
    call.c = call.d;
    call.beta = 1;
  }
  return execute_pass(plan, seen, call);
}

}  // namespace cutlass_ops
