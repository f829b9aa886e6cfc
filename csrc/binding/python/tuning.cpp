// The entries of tuning files, from and to Python by the names of their fields.
#include "binding/call/loaded_tuning.h"
#include "binding/python/module.h"

namespace cutlass_ops {
namespace {

void add_entry(Tuning& tuning, const py::dict& fields, const Menu& menu) {
  TuningKey key;
#define CUTLASS_OPS_READ(type, name) key.name = fields[#name].cast<type>();
  CUTLASS_OPS_TUNING_FIELDS(CUTLASS_OPS_READ)
#undef CUTLASS_OPS_READ
  const auto number = [&](const char* name) { return fields[name].cast<int>(); };
  const auto kernel = fields["kernel"].cast<std::string>();
  const auto [m, n, k] = fields["tile"].cast<std::array<int, 3>>();
  const auto [down, across] = fields["cluster"].cast<std::array<int, 2>>();
  const Choice choice{menu.find(kernel),    bool(number("swap")), {m, n, k, number("matrices")},
                      {down, across},       number("split_k"),    number("stream_k"),
                      bool(number("fused"))};
  TORCH_CHECK_VALUE(choice.kernel, "no kernel is named '", kernel, "'");
  const auto range = fields["m_range"].cast<std::optional<std::array<int64_t, 2>>>();
  const auto [least, most] = range.value_or(std::array{key.m, key.m});
  tuning.add(key, {choice, key.m, least, most, bool(number("torch_wins"))}, range.has_value());
}

}  // namespace

py::dict fields_of(const TuningKey& key) {
  py::dict fields;
#define CUTLASS_OPS_WRITE(type, name) fields[#name] = key.name;
  CUTLASS_OPS_TUNING_FIELDS(CUTLASS_OPS_WRITE)
#undef CUTLASS_OPS_WRITE
  return fields;
}

void define_tuning(py::module_& module) {
  module.def("set_tuning", [](const std::map<int, std::vector<py::dict>>& slots) {
    std::map<int, Tuning> tunings;
    for (const auto& [slot, entries] : slots) {
      for (const py::dict& fields : entries) {
        add_entry(tunings[slot], fields, slot < 0 ? whole_menu_for(-slot) : compiled_menu());
      }
    }
    load_tunings(std::move(tunings));
  });
}

}  // namespace cutlass_ops
