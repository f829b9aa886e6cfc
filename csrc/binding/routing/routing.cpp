#include "binding/routing/routing.h"

#include "binding/call/settings.h"
#include "binding/routing/verdict.h"

namespace cutlass_ops {

void set_routing(bool on, bool everything) {
  set_routes_everything(everything);
  set_matrix_routing(on);
  set_grouped_routing(on);
  set_scaled_routing(on);
  set_vector_routing(on && settings::is_batch_invariant());
  set_linear_override(on && settings::is_batch_invariant());
}

}  // namespace cutlass_ops
