// What sets a call with segments or an epilogue apart. All of it follows from the epilogue's entry.
#pragma once

#include "binding/call/arguments.h"

namespace cutlass_ops {

Epilogue epilogue_named(std::string_view name, OptionalName activation, bool saves = false);

// Of the result. It checks all but the dtypes of the first segments and of the bias.
c10::SymDimVector fused_shape(const Arguments& arguments);

// What a Problem has as its c, if there is no bias.
const Tensor* first_element_input(const Fusion& fusion);

// Adds the rest of the call to the problem of its first segments.
void describe_fusion(const Arguments& arguments, const Strided& result, Problem& problem);

// Of its last three dimensions.
Matrix matrix_of(const Tensor& tensor);

inline bool is_stored(const EpilogueSpec::Named& output, const Epilogue& epilogue) {
  return output.kind != Field::saved || epilogue.saves;
}

}  // namespace cutlass_ops
