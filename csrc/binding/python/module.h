// The parts of the private Python module.
#pragma once

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "core/tuning.h"

namespace cutlass_ops {

namespace py = pybind11;

void define_planning(py::module_& module);
void define_tuning(py::module_& module);

// The menu as a whole build for a typical GPU would have it.
const Menu& whole_menu_for(int arch);

py::dict fields_of(const TuningKey& key);

}  // namespace cutlass_ops
