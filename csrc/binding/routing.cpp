#include "binding/routing.h"

#include "binding/route_dense.h"
#include "binding/route_grouped.h"
#include "binding/route_linear.h"
#include "binding/route_scaled.h"
#include "binding/route_verdict.h"
#include "binding/settings.h"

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
