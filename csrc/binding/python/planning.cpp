// The menu, and calls that Python checks, plans, or runs by a plan of its choice.
#include "binding/call/backends.h"
#include "binding/call/fusion.h"
#include "binding/call/loaded_tuning.h"
#include "binding/ops/product.h"
#include "binding/python/module.h"
#include "binding/routing/policy.h"
#include "core/cost.h"
#include "core/families/family.h"

namespace cutlass_ops {
namespace {

// A call that owns its arguments.
struct Call {
  Tensors a, b;
  OptionalTensor c;
  Scalar alpha, beta;
  std::optional<ScalarType> out_dtype;
  std::optional<std::string> precision, kernel;
  std::optional<int64_t> split_k;
  Epilogue epilogue;
  Tensors inputs;
  std::vector<double> scalars;
  OptionalTensor offsets, rows_of_a;
  std::optional<Scaled> scaled;
  Tensors low_rank;
  OptionalTensor bound;
  bool bounds_k;
  const Fusion fusion{epilogue, a, b, inputs, scalars, low_rank};  // a Call is never copied

  Arguments arguments() const {
    TORCH_CHECK_VALUE(!a.empty() && !b.empty(), "a and b need a segment each");
    const bool is_plain =
        epilogue.is_linear() && a.size() == 1 && b.size() == 1 && low_rank.empty();
    return {a[0],
            b[0],
            c,
            alpha,
            beta,
            out_dtype,
            precision,
            kernel,
            split_k,
            is_plain ? nullptr : &fusion,
            offsets ? &*offsets : nullptr,
            rows_of_a ? &*rows_of_a : nullptr,
            scaled ? &*scaled : nullptr,
            bound ? &*bound : nullptr,
            !bound     ? Bounded::no
            : bounds_k ? Bounded::in_k
                       : Bounded::in_m};
  }
};

struct Candidate {
  Problem problem;
  Plan plan;
  Device device;
  const Menu* menu;
  const char* kept_because;
  bool whole_k;
};

std::pair<Problem, Request> posed(const Call& call, const Menu& menu, int slot) {
  const Arguments arguments = call.arguments();
  const c10::SymDimVector shape = result_shape(arguments);
  Request request = request_of(arguments, menu);
  request.tuning = loaded_tuning(slot);
  return {problem_of(arguments, request, C10_AS_INTARRAYREF_SLOW(shape)), request};
}

std::vector<Candidate> candidates_on(const Call& call, const Menu& menu, const Device& device,
                                     int slot) {
  auto [problem, request] = posed(call, menu, slot);
  // Routing judges by the whole of a real GPU, whatever the stream's share.
  const Device& whole = slot >= 0 ? cuda::whole_device(slot) : device;
  const char* kept_because =
      problem.has_fusion() ? nullptr : reason_to_keep(call.arguments(), problem, menu, whole, slot);
  if (problem.is_scaled() && !request.kernel && !menu.serves(problem, device))
    problem = widened(problem);
  std::vector<Candidate> found;
  for (const Plan& plan : candidates(menu, problem, device, request)) {
    found.push_back({problem, plan, device, &menu, kept_because, request.whole_k});
  }
  return found;
}

// The kernels that take the problem's dtype and yet cannot run it, each with the reason.
std::map<std::string, std::string> obstacles_of(const Candidate& candidate) {
  const auto& [problem, plan, device, menu, kept_because, whole_k] = candidate;
  std::map<std::string, std::string> reasons;
  for (const Kernel& kernel : menu->kernels) {
    const Obstacle found = obstacle(*menu, kernel, problem, device);
    if (found != Obstacle::none && found != Obstacle::dtype) {
      reasons[kernel.name] = explain(found, kernel, problem, device);
    }
  }
  return reasons;
}

// The result is `out` unless the plan leaves steps to ATen.
Tensors run_candidate(const Call& call, const Candidate& candidate, const Tensor& out) {
  const Arguments arguments = call.arguments();
  check_out(arguments, out);
  check_no_overlap(arguments, out);
  TORCH_CHECK(
      out.is_cuda() && candidate.menu == &compiled_menu() &&
          candidate.problem == problem_of(arguments, request_of(arguments, compiled_menu()), out),
      "the plan was made for another problem or device");
  if (!arguments.fusion) return {cuda::gemm_into(arguments, out, &candidate.plan).result};
  const Tensors outputs = cuda::fuse_into(arguments, out, &candidate.plan).outputs;
  return candidate.plan.fused ? outputs : compute_in_steps(arguments, outputs);
}

py::dict kernel_fields(const Kernel& kernel) {
  using namespace py::literals;
  const int side = kernel.family->most_cluster_side();
  const char* variant = kernel.is_variant ? epilogue_specs()[kernel.epilogue].name : "";
  py::list widths;
  for (int n = kernel.least_n; n <= kernel.tile.n; n += kernel.step_n) widths.append(n);
  return py::dict("name"_a = kernel.name, "arch"_a = kernel.arch, "kind"_a = kernel.kind,
                  "dtype"_a = name_of(kernel.dtype), "precision"_a = name_of(kernel.precision),
                  "layouts"_a = py::make_tuple(name_of(kernel.layout_a), name_of(kernel.layout_b)),
                  "tile"_a = py::make_tuple(kernel.tile.m, kernel.tile.n, kernel.tile.k),
                  "cluster"_a = py::make_tuple(side, side), "stages"_a = kernel.stages,
                  "alignment"_a = kernel.alignment, "shared_bytes"_a = kernel.shared_bytes,
                  "fuses"_a = kernel.fuses() && !kernel.is_variant, "variant"_a = variant,
                  "built"_a = kernel.built, "widths"_a = py::tuple(widths));
}

py::dict plan_fields(const Candidate& candidate) {
  using namespace py::literals;
  const Plan& plan = candidate.plan;
  const Usage usage = plan.kernel ? usage_of(plan, plan.seen(candidate.problem), candidate.device)
                                  : Usage{0, 0, ""};
  py::list repack;
  if (plan.callers_a().in_workspace()) repack.append("a");
  if (plan.callers_b().in_workspace()) repack.append("b");
  return py::dict("kernel"_a = plan.kernel ? py::cast(plan.kernel->name) : py::none(),
                  "swap"_a = plan.swap, "repack"_a = py::tuple(repack), "split_k"_a = plan.slices,
                  "tile"_a = py::make_tuple(plan.tile.m, plan.tile.n, plan.tile.k),
                  "raster"_a = plan.raster == Raster::along_m ? "m" : "n",
                  "matrices"_a = plan.tile.matrices, "stream_k"_a = choice_of(plan).stream_k_blocks,
                  "cluster"_a = py::make_tuple(plan.cluster.m, plan.cluster.n),
                  "swizzle"_a = plan.swizzle, "workspace_bytes"_a = plan.workspace_bytes,
                  "estimated_us"_a = plan.microseconds, "tile_share"_a = usage.tile_share,
                  "sm_share"_a = usage.sm_share, "limit"_a = usage.limit, "fused"_a = plan.fused,
                  "drawn"_a = plan.drawn, "passes"_a = plan.passes, "joined"_a = plan.joined,
                  "triangular"_a = plan.triangular);
}

}  // namespace

const Menu& whole_menu_for(int arch) {
  static std::map<int, Menu> menus;
  return menus.try_emplace(arch, compiled_menu().built_for(arch)).first->second;
}

void define_planning(py::module_& module) {
  module.def("kernels", [] {
    py::list rows;
    for (const Kernel& kernel : compiled_menu().kernels) rows.append(kernel_fields(kernel));
    return rows;
  });
  module.def("typical_archs", typical_archs);

  py::class_<Candidate>(module, "Candidate", py::module_local())
      .def("fields", plan_fields)
      .def("obstacles", obstacles_of)
      .def("tuning_key",
           [](const Candidate& candidate) { return fields_of(key_of(candidate.problem)); })
      .def_property_readonly("tuned",
                             [](const Candidate& candidate) { return candidate.plan.tuned; })
      .def_property_readonly(
          "is_scaled", [](const Candidate& candidate) { return candidate.problem.is_scaled(); })
      .def_readonly("kept_because", &Candidate::kept_because)
      .def_readonly("whole_k", &Candidate::whole_k)
      .def_property_readonly("sm_count",
                             [](const Candidate& candidate) { return candidate.device.sm_count; })
      .def("floors", [](const Candidate& candidate) {
        Device card = candidate.device;
        card.dram_bytes_per_us = card.peak_dram_bytes_per_us.value_or(card.dram_bytes_per_us);
        const Floor floor = floor_of(candidate.problem, card);
        return std::pair(floor.memory, floor.math);
      });

  py::class_<Epilogue>(module, "Epilogue", py::module_local()).def(py::init(&epilogue_named));

  py::class_<Scaled>(module, "Scaled", py::module_local())
      .def(py::init<OptionalTensor, OptionalTensor, bool, bool>(), py::arg("a"), py::arg("b"),
           py::arg("fast_sums") = false, py::arg("marked") = false);

  py::class_<Call>(module, "Call", py::module_local())
      .def(py::init<Tensors, Tensors, OptionalTensor, double, double, std::optional<ScalarType>,
                    std::optional<std::string>, std::optional<std::string>, std::optional<int64_t>,
                    Epilogue, Tensors, std::vector<double>, OptionalTensor, OptionalTensor,
                    std::optional<Scaled>, Tensors, OptionalTensor, bool>())
      .def("result_shape",
           [](const Call& call) {
             const c10::SymDimVector shape = result_shape(call.arguments());
             return std::vector<c10::SymInt>(shape.begin(), shape.end());
           })
      .def("result_dtype", [](const Call& call) { return call.arguments().result_dtype(); })
      .def("check_out",
           [](const Call& call, const Tensor& out) { check_out(call.arguments(), out); })
      .def("candidates_on_gpu",
           [](const Call& call, int index) {
             return candidates_on(call, compiled_menu(), cuda::current_share(index), index);
           })
      .def("estimate_on_gpu",
           [](const Call& call, int index) {
             const Menu& menu = compiled_menu();
             const auto [problem, request] = posed(call, menu, index);
             return select(menu, problem, cuda::current_share(index), request).microseconds;
           })
      .def("candidates_on_arch",
           [](const Call& call, int arch) {
             return candidates_on(call, whole_menu_for(arch), typical_device(arch).value(), -arch);
           })
      // For tests: a share of a card that is not there.
      .def("candidates_on_card",
           [](const Call& call, int arch, const std::string& name, int sm_count,
              int largest_cluster) {
             const Device like = typical_device(arch).value();
             const Device card =
                 real_device(name, arch, like.sm_count, like.shared_bytes, like.l2_bytes);
             return candidates_on(call, whole_menu_for(arch),
                                  share_of(card, sm_count, largest_cluster), -arch);
           })
      .def("exponentiate",
           [](const Call& call, const OptionalTensor& terms, const OptionalTensor& row_grads,
              float smoothing, float z_loss) {
             return cuda::exponentiate(call.arguments(), terms, row_grads, smoothing, z_loss);
           })
      .def("fuse_into",
           [](const Call& call, const Tensor& out) {
             check_out(call.arguments(), out);
             return cuda::fuse_into(call.arguments(), out).plan.fused;
           })
      .def("wmma_baseline", [](const Call& call) { return cuda::wmma_baseline(call.arguments()); })
      .def("run", run_candidate);
}

}  // namespace cutlass_ops
