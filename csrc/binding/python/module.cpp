// The private Python module. Importing it registers the ops.
#include "binding/python/module.h"

#include "binding/call/backends.h"
#include "binding/call/settings.h"
#include "binding/layers/logits.h"
#include "binding/layers/support.h"
#include "binding/routing/record.h"
#include "binding/routing/routing.h"
#include "binding/routing/verdict.h"

namespace cutlass_ops {

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  define_planning(module);
  define_tuning(module);
  module.def("gradients_asked_for", gradients_asked_for);
  module.def("input_to_add_to", input_to_add_to);
  module.def("begin_holding", begin_holding);
  module.def("end_holding", end_holding);
  module.def("autocast_cast", autocast_cast);
  module.def("free_tile_counters", cuda::free_tile_counters);
  module.def("sum_rows", cuda::sum_rows);
  module.def("balance_terms", cuda::balance_terms);
  module.def("sums_without_ignored", sums_without_ignored);
  module.def("diverge", cuda::diverge);
  module.def("quantize", cuda::quantize);
  module.def("apply_gate", cuda::apply_gate);
  module.def("sort_slots", cuda::sort_slots);
  module.def("slot_dots", cuda::slot_dots);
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
      py::list problems;
      for (const auto& [key, calls] : count.problems)
        problems.append(py::make_tuple(fields_of(key), calls));
      rows.append(py::make_tuple(op, dtype, batch, m, n, k, kernel ? kernel->name : nullptr,
                                 count.calls, reason, py::tuple(problems)));
    }
    return rows;
  });
}

}  // namespace cutlass_ops
