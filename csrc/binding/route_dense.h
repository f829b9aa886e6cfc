// Routes torch's products of matrices and of vectors.
#pragma once

namespace cutlass_ops {

void set_matrix_routing(bool on);
void set_vector_routing(bool on);

}  // namespace cutlass_ops
