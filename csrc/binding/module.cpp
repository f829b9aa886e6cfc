// The private Python module. Importing it registers the ops.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <cstring>
#include <map>

#include "binding/activation.h"
#include "binding/backends.h"
#include "binding/layer_support.h"
#include "binding/loaded_tuning.h"
#include "binding/route_policy.h"
#include "binding/route_record.h"
#include "binding/route_verdict.h"
#include "binding/routing.h"
#include "binding/settings.h"
#include "binding/softmax.h"
#include "core/cost.h"
#include "core/families/family.h"

namespace cutlass_ops {
namespace {

namespace py = pybind11;

// A call that owns its arguments.
struct Call {
  Tensor a, b;
  OptionalTensor c;
  Scalar alpha, beta;
  std::optional<ScalarType> out_dtype;
  std::optional<std::string> precision, kernel;
  std::optional<int64_t> split_k;
  std::optional<std::string> activation;
  bool backward, keeps_inputs;
  OptionalTensor paired, offsets, rows_of_a;
  std::optional<Scaled> scaled;

  Epilogue epilogue() const {
    using Op = Epilogue::Op;
    TORCH_CHECK_VALUE(activation || !(backward || paired), backward ? "backward" : "up",
                      " needs an activation");
    if (!activation) return {};
    const Op op = paired ? (backward ? Op::backpropagate_gate : Op::gate)
                         : (backward ? Op::backpropagate : Op::activate);
    return epilogue_of(op, *activation, keeps_inputs);
  }

  Arguments arguments() const {
    return {a,
            b,
            c,
            alpha,
            beta,
            out_dtype,
            precision,
            kernel,
            split_k,
            epilogue(),
            paired ? &*paired : nullptr,
            nullptr,
            offsets ? &*offsets : nullptr,
            rows_of_a ? &*rows_of_a : nullptr,
            scaled ? &*scaled : nullptr};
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

const Menu& whole_menu_for(int arch) {
  static std::map<int, Menu> menus;
  return menus.try_emplace(arch, compiled_menu().built_for(arch)).first->second;
}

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
  const char* kept_because =
      call.activation ? nullptr : reason_to_keep(call.arguments(), problem, menu, device, slot);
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

// Kernel, swap, tile, matrices, cluster, K slices, stream-K blocks, fusion, the range of M, and
// whether torch wins.
using NamedEntry = std::tuple<std::string, bool, std::array<int, 3>, int, std::array<int, 2>, int,
                              int, bool, std::optional<std::array<int64_t, 2>>, bool>;

void set_tuning(const std::map<int, std::map<std::pair<TuningKey, bool>, NamedEntry>>& slots) {
  std::map<int, Tuning> tunings;
  for (const auto& [slot, entries] : slots) {
    const Menu& menu = slot < 0 ? whole_menu_for(-slot) : compiled_menu();
    for (const auto& [key, named] : entries) {
      const auto& [name, swap, tile, matrices, cluster, slices, stream_k, fused, range, loses] =
          named;
      const Kernel* kernel = menu.find(name);
      TORCH_CHECK_VALUE(kernel, "no kernel is named '", name, "'");
      const Choice choice{
          kernel,   swap, {tile[0], tile[1], tile[2], matrices}, {cluster[0], cluster[1]}, slices,
          stream_k, fused};
      const int64_t m = std::get<kPlaceOfM>(key.first);
      const auto [least, most] = range.value_or(std::array{m, m});
      tunings[slot].add(key.first, {choice, m, least, most, loses}, key.second);
    }
  }
  load_tunings(std::move(tunings));
}

// Returns the result, which is `out` unless a pass does an activation.
Tensor run_candidate(const Call& call, const Candidate& candidate, const Tensor& out) {
  const Arguments arguments = call.arguments();
  check_out(arguments, out);
  check_no_overlap(arguments, out);
  TORCH_CHECK(
      out.is_cuda() && candidate.menu == &compiled_menu() &&
          candidate.problem == problem_of(arguments, request_of(arguments, compiled_menu()), out),
      "the plan was made for another problem or device");
  return cuda::gemm_into(arguments, out, &candidate.plan).result;
}

py::dict fields_of(const Kernel& kernel) {
  using namespace py::literals;
  const int side = kernel.family->most_cluster_side();
  const char* variant = kernel.is_variant() ? std::strrchr(kernel.name, '_') + 1 : "";
  py::list widths;
  for (int n = kernel.least_n; n <= kernel.tile.n; n += kernel.step_n) widths.append(n);
  return py::dict("name"_a = kernel.name, "arch"_a = kernel.arch, "kind"_a = kernel.kind,
                  "dtype"_a = name_of(kernel.dtype), "precision"_a = name_of(kernel.precision),
                  "layouts"_a = py::make_tuple(name_of(kernel.layout_a), name_of(kernel.layout_b)),
                  "tile"_a = py::make_tuple(kernel.tile.m, kernel.tile.n, kernel.tile.k),
                  "cluster"_a = py::make_tuple(side, side), "stages"_a = kernel.stages,
                  "alignment"_a = kernel.alignment, "shared_bytes"_a = kernel.shared_bytes,
                  "fuses"_a = kernel.fuses() && !kernel.is_variant(), "variant"_a = variant,
                  "built"_a = kernel.built, "widths"_a = py::tuple(widths));
}

py::dict fields_of(const Candidate& candidate) {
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

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("kernels", [] {
    py::list rows;
    for (const Kernel& kernel : compiled_menu().kernels) rows.append(fields_of(kernel));
    return rows;
  });

  module.def("set_tuning", set_tuning);
  module.def("gradients_asked_for", gradients_asked_for);
  module.def("autocast_cast", autocast_cast);
  module.def("typical_archs", typical_archs);
  module.def("free_tile_counters", cuda::free_tile_counters);
  module.def("sum_rows", cuda::sum_rows);
  module.def("balance_terms", cuda::balance_terms);
  module.def("quantize", cuda::quantize);
  module.def("hold_sms", cuda::hold_sms);
  module.def("set_reserved_sms", settings::set_reserved_sms);
  module.def("sms_to_leave_free", settings::sms_to_leave_free);
  module.def("set_batch_invariant", settings::set_batch_invariant);
  module.def("set_dependent_launch", settings::set_dependent_launch);
  module.def("set_routing", set_routing);
  py::enum_<Timer>(module, "Timer", py::module_local())
      .value("inductor", Timer::inductor)
      .value("tuner", Timer::tuner);
  module.def("set_timer", set_timer);
  module.def("routed_calls", [](bool clear) {
    py::list rows;
    for (const auto& [route, count] : counted_routes(clear)) {
      const auto& [op, dtype, batch, m, n, k, kernel, reason] = route;
      rows.append(py::make_tuple(op, dtype, batch, m, n, k, kernel ? kernel->name : nullptr,
                                 count.calls, reason, py::tuple(py::cast(count.problems))));
    }
    return rows;
  });

  py::class_<Candidate>(module, "Candidate", py::module_local())
      .def("fields", py::overload_cast<const Candidate&>(fields_of))
      .def("obstacles", obstacles_of)
      .def("tuning_key", [](const Candidate& candidate) { return key_of(candidate.problem); })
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

  py::class_<Scaled>(module, "Scaled", py::module_local())
      .def(py::init<OptionalTensor, OptionalTensor, bool>());

  py::class_<Call>(module, "Call", py::module_local())
      .def(py::init<Tensor, Tensor, OptionalTensor, double, double, std::optional<ScalarType>,
                    std::optional<std::string>, std::optional<std::string>, std::optional<int64_t>,
                    std::optional<std::string>, bool, bool, OptionalTensor, OptionalTensor,
                    OptionalTensor, std::optional<Scaled>>())
      .def("result_shape",
           [](const Call& call) {
             const c10::SymDimVector shape = result_shape(call.arguments());
             return std::vector<c10::SymInt>(shape.begin(), shape.end());
           })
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
           [](const Call& call, const Tensor& out, Tensor targets, Tensor target_sums,
              OptionalTensor row_grads, float scale, float cap, float smoothing, float z_loss,
              bool wants_gradient) {
             return exponentiate(
                 call.arguments(),
                 {targets, target_sums, row_grads, scale, cap, smoothing, z_loss, wants_gradient},
                 out);
           })
      .def("run_if_fused",
           [](const Call& call, const Tensor& out, const std::vector<Tensor>& outputs) {
             std::array<Tensor, 2> further;
             std::copy_n(outputs.begin(), std::min(outputs.size(), further.size()),
                         further.begin());
             Arguments arguments = call.arguments();
             arguments.epilogue.keeps_inputs &= !outputs.empty();
             check_out(arguments, out);
             return out.is_cuda() && cuda::gemm_if_fused(arguments, out, further);
           })
      .def("wmma_baseline", [](const Call& call) { return cuda::wmma_baseline(call.arguments()); })
      .def("run", run_candidate);
}

}  // namespace cutlass_ops
