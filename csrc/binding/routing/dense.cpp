// Routes torch's products of matrices and of vectors.
#include "binding/call/settings.h"
#include "binding/routing/routing.h"
#include "binding/routing/verdict.h"

namespace cutlass_ops {
namespace {

// Wider than any layer. Over this, one sum on tensor cores drifts by more than bfloat16 rounds.
constexpr int64_t kLongestDot = 1 << 17;

// An ATen overload, and where its arguments are. -1 marks one that it lacks.
struct Overload : Override {
  using Override::Override;

  const int alpha = place("alpha"), beta = place("beta"), out_dtype = place("out_dtype");
  const int c = beta >= 0 ? 0 : -1, a = c + 1;
  const int out = op().operator_name().name.back() == '_' ? 0 : place("out");
};

// The arguments of a call. a and b are borrowed from the stack.
struct Given {
  Given(const Overload& own, at::ArrayRef<c10::IValue> values)
      : a(values[own.a].toTensor()), b(values[own.a + 1].toTensor()) {
    if (own.c >= 0) c = values[own.c].toTensor();
    if (own.out >= 0) out = values[own.out].toTensor();
    if (own.alpha >= 0) alpha = values[own.alpha].toScalar(), beta = values[own.beta].toScalar();
    if (own.out_dtype >= 0) out_dtype = values[own.out_dtype].toScalarType();
  }

  const Tensor &a, &b;
  OptionalTensor c, out;
  Scalar alpha = 1, beta = 1;
  std::optional<ScalarType> out_dtype;
};

void route_matrices(const c10::OperatorHandle&, c10::DispatchKeySet, torch::jit::Stack*);
void route_vectors(const c10::OperatorHandle&, c10::DispatchKeySet, torch::jit::Stack*);

const auto& of_matrices() {
  static const Overrides<Overload, route_matrices> all(
      {"mm", "addmm", "bmm", "baddbmm", "mm.out", "addmm.out", "bmm.out", "baddbmm.out", "addmm_",
       "baddbmm_", "mm.dtype", "addmm.dtype", "bmm.dtype", "baddbmm.dtype", "mm.dtype_out",
       "addmm.dtype_out", "bmm.dtype_out", "baddbmm.dtype_out"},
      __FILE__);
  return all;
}

// torch makes mv.out of addmv.out, and dot.out of dot.
const auto& of_vectors() {
  static const Overrides<Overload, route_vectors> all({"mv", "addmv", "addmv.out", "addmv_", "dot"},
                                                      __FILE__);
  return all;
}

// As torch would, which otherwise keeps the call.
void resize_if_empty(const Tensor& out, const Arguments& arguments, int rank) {
  if (out.numel() > 0 || out.scalar_type() != arguments.result_dtype()) return;
  const Verdict verdict = judge(arguments, {});
  if (verdict.problem && has_product(*verdict.problem))
    out.resize__symint(c10::SymIntArrayRef(verdict.shape).slice(0, rank));
}

void route_matrices(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) {
  Overload& own = of_matrices()[op];
  const Given given(own, torch::jit::last(*stack, op.schema().arguments().size()));
  const auto& [a, b, c, out, alpha, beta, out_dtype] = given;
  const int rank = own.name()[0] == 'b' ? 3 : 2;
  if (is_timed_by_tuner() || a.dim() != rank || b.dim() != rank ||
      (rank == 3 && a.size(0) != b.size(0))) {
    return own.call_covered(keys, stack);
  }
  const Arguments arguments{a, b, c, alpha, beta, out_dtype};
  if (out && settings::is_batch_invariant()) resize_if_empty(*out, arguments, rank);
  follow(judge(arguments, out), own, arguments, out, keys, stack);
}

void route_vectors(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack) {
  Overload& own = of_vectors()[op];
  const Given given(own, torch::jit::last(*stack, op.schema().arguments().size()));
  const bool is_dot = own.name()[0] == 'd';
  if (is_timed_by_tuner() || given.a.dim() != (is_dot ? 1 : 2) || given.b.dim() != 1 ||
      !is_plain(given.a) || !is_plain(given.b) || !is_plain(given.c.value_or(given.b))) {
    return own.call_covered(keys, stack);
  }
  const auto as_column = [](const OptionalTensor& vector) {
    return vector ? OptionalTensor(vector->unsqueeze(-1)) : std::nullopt;
  };
  const Tensor a = is_dot ? given.a.unsqueeze(0) : given.a, b = given.b.unsqueeze(1);
  const OptionalTensor c = as_column(given.c);
  const Arguments arguments{a, b, c, given.alpha, given.beta};
  if (given.out) resize_if_empty(*given.out, arguments, 1);
  const OptionalTensor out = as_column(given.out);
  const Verdict verdict = is_dot && b.numel() > kLongestDot
                              ? Verdict{"so long a dot product needs its sum in slices"}
                              : judge(arguments, out);
  follow(verdict, own, arguments, out, keys, stack);
  if (verdict.kept_because) return;
  const Tensor column = stack->back().toTensor();
  stack->back() = given.out ? *given.out : is_dot ? column.squeeze_() : column.squeeze_(1);
}

}  // namespace

void set_matrix_routing(bool on) { of_matrices().set_installed(on); }

void set_vector_routing(bool on) { of_vectors().set_installed(on); }

}  // namespace cutlass_ops
