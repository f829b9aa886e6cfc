#include "binding/ops/adapters.h"

#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/ones.h>

#include "binding/call/backends.h"
#include "binding/ops/node.h"
#include "binding/ops/ops.h"
#include "core/dropout.h"

namespace cutlass_ops {
namespace {

constexpr int kMostMasks = 16;

void check_seed(const Tensor& seed, const Tensor& x) {
  TORCH_CHECK(seed.defined() && seed.scalar_type() == at::kLong && seed.sym_numel() == 1 &&
                  seed.device() == x.device(),
              "dropout needs one int64 as its seed, on ", x.device());
}

// x where a mask keeps it, unscaled.
template <bool kRuns>
Tensor dropped_op(const Tensor& x, const Tensor& seed, double probability, int64_t mask) {
  check_seed(seed, x);
  TORCH_CHECK(x.dim() == 2 && probability > 0 && probability <= 1 && mask >= 0 && mask < kMostMasks,
              "_dropped takes a matrix, a probability over 0, and one of ", kMostMasks, " masks");
  if (!kRuns || x.numel() == 0) return x.new_empty_symint(x.sym_sizes());
  if (on_gpu(x) && x.element_size() > 4)
    return x.mul(dropped_op<true>(x.new_ones(x.sizes(), at::kFloat), seed, probability, mask));
  if (x.is_cuda()) {
    const Tensor result = x.new_empty(x.sizes());
    cuda::drop_into(x, seed, probability, mask, result);
    return result;
  }
  const Tensor drops = x.new_empty(x.sizes(), at::kBool);
  auto values = drops.accessor<bool, 2>();
  const uint64_t key = *seed.const_data_ptr<int64_t>();
  const uint32_t threshold = dropout_threshold(probability);
  const auto multiply = [](uint64_t x, uint64_t y) {
    return Product{uint32_t(x * y), uint32_t(x * y >> 32)};
  };
  for (int64_t row = 0, cols = x.size(1); row < values.size(0); ++row) {
    Draws draws{};
    for (int64_t col = 0; col < cols; ++col) {
      if (col % kDrawnTogether == 0) draws = draw(key, mask, row, col, multiply);
      values[row][col] = !draws.keeps(col % kDrawnTogether, threshold);
    }
  }
  return x.masked_fill(drops, 0).contiguous();
}

// The steps. Their products are gemm's, so autograd can follow them.
class Steps {
 public:
  Steps(const Adapters& adapters, ScalarType dtype, bool is_followed)
      : adapters_(adapters), dtype_(dtype), is_followed_(is_followed) {}

  Tensors forward(const Tensor& x, at::IntArrayRef starts, int64_t width) const {
    Tensors t, u;
    for (size_t i = 0; i < adapters_.size(); ++i) {
      const Tensor b = adapters_.b[i].mul(adapters_.scale_of_u(i)).to(dtype_);
      t.push_back(projection(x, i));
      u.push_back(at::constant_pad_nd(b, {0, 0, starts[i], width - starts[i] - fixed_size(b, 0)}));
    }
    return {side_by_side(t), laid(side_by_side(u).t(), adapters_.is_transposed)};
  }

  AdapterResults backward(const AdapterGrads& given, bool wants_x, bool keeps_range) const {
    AdapterResults found;
    Tensors dt, factors;
    for (size_t i = 0; i < adapters_.size(); ++i) {
      const Tensor &a = adapters_.a[i], &b = adapters_.b[i], &dy = given.dy[i];
      const Tensor wide = multiply_wide(dy, b, adapters_.scale(i), keeps_range);
      dt.push_back(wide.to(dtype_));
      factors.push_back(a.to(dtype_).t());
      if (given.x.defined()) {
        const Tensor da = multiply_wide(dropped(given.x, i).t(), wide, 1, keeps_range);
        found.da.push_back(da.t().to(a.scalar_type()).contiguous());
      }
      if (given.t.defined()) {
        const Tensor t = is_followed_ && given.x.defined() ? projection(given.x, i)
                                                           : adapters_.part_of(given.t, i);
        found.db.push_back(multiply(dy.t(), t, adapters_.scale_of_u(i), true).to(b.scalar_type()));
      }
      if (wants_x && adapters_.has_dropout()) {
        const Tensor term = dropped(multiply(dt[i], factors[i].t()), i);
        found.term = i ? found.term.add(term) : term;
      }
    }
    if (wants_x && !adapters_.has_dropout()) {
      found.dt = side_by_side(dt);
      found.factors = laid(side_by_side(factors).t(), !adapters_.is_transposed);
    }
    return found;
  }

 private:
  Tensor multiply(const Tensor& a, const Tensor& b, double alpha = 1, bool is_wide = false) const {
    const auto dtype = is_wide ? at::toOpMathType(dtype_) : dtype_;
    return gemm_op().call(a, b, {}, alpha, 1, dtype, {}, {}, {}, {});
  }

  Tensor projection(const Tensor& x, size_t i) const {
    return multiply(dropped(x, i), adapters_.a[i].to(dtype_).t(), adapters_.scale_of_t(i));
  }

  // With `keeps_range`, b is scaled into the range of a's dtype before it is rounded.
  Tensor multiply_wide(const Tensor& a, const Tensor& b, double alpha, bool keeps_range) const {
    if (!keeps_range || TORCH_GUARD_OR_FALSE(b.sym_numel().sym_eq(0)))
      return multiply(a, b.to(dtype_), alpha, true);
    const Tensor most = b.detach().abs().amax().clamp_min(std::numeric_limits<float>::min());
    return multiply(a, b.div(most).to(dtype_), alpha, true).mul(most);
  }

  Tensor dropped(const Tensor& x, size_t i) const {
    static const auto op = op_named<decltype(dropped_op<true>)>("cutlass_ops::_dropped");
    if (adapters_.dropout(i) == 0) return x;
    const Tensor source = is_followed_ ? at::ones_symint(x.sym_sizes(), x.options()) : x;
    const Tensor found = op.call(source, adapters_.seed, adapters_.dropout(i), adapters_.mask(i));
    return is_followed_ ? x.mul(found) : found;
  }

  Tensor side_by_side(Tensors parts) const {
    for (size_t i = 0; i < parts.size(); ++i) {
      const int64_t padding = adapters_.end_rank(i) - adapters_.first_rank(i) - adapters_.rank(i);
      parts[i] = at::constant_pad_nd(parts[i], {0, padding});
    }
    return at::cat(parts, 1);
  }

  static Tensor laid(const Tensor& matrix, bool by_rows) {
    return by_rows ? matrix.contiguous() : matrix.t().contiguous().t();
  }

  const Adapters& adapters_;
  const ScalarType dtype_;
  const bool is_followed_;
};

void check_adapters(const Adapters& adapters, const Tensor& like) {
  TORCH_CHECK(like.dim() == 2 && adapters.size() > 0 && adapters.size() <= kMaxSegments &&
                  adapters.b.size() == adapters.size() &&
                  adapters.settings.size() == adapters.size() * Adapters::kSettings,
              "a matrix takes one to ", kMaxSegments, " adapters, each with its settings");
  if (adapters.has_dropout()) check_seed(adapters.seed, like);
  for (size_t i = 0; i < adapters.size(); ++i) {
    const Tensor &a = adapters.a[i], &b = adapters.b[i];
    check_placed("an adapter: ", "A", a, like);
    check_placed("an adapter: ", "B", b, like);
    TORCH_CHECK(a.dim() == 2 && b.dim() == 2 && fixed_size(b, 1) == adapters.rank(i) &&
                    adapters.rank(i) > 0 && fixed_size(a, 1) == fixed_size(adapters.a[0], 1),
                "an adapter's A of shape ", a.sym_sizes(), " and B of shape ", b.sym_sizes(),
                " do not go together, or with the other adapters of their input");
    TORCH_CHECK(adapters.dropout(i) >= 0 && adapters.dropout(i) <= 1 && adapters.mask(i) >= 0 &&
                    adapters.mask(i) < kMostMasks,
                "an adapter's dropout must lie between 0 and 1, with one of ", kMostMasks,
                " masks");
  }
}

void check_matrix(const char* name, const Tensor& matrix, const Tensor& like, int64_t cols) {
  check_placed("an adapter: ", name, matrix, like);
  TORCH_CHECK(matrix.dim() == 2 && must_equal(matrix.sym_size(0), like.sym_size(0)) &&
                  must_equal(matrix.sym_size(1), cols) && matrix.dtype() == like.dtype(),
              "an adapter: ", name, " has shape ", matrix.sym_sizes(), ", but needs ",
              like.sym_size(0), " x ", cols, " values of ", spell(like.scalar_type()));
}

bool suit_passes(const Adapters& adapters, const Tensor& like) {
  const auto suits = [&](const Tensor& factor, int dim) {
    return (factor.scalar_type() == at::kFloat || factor.dtype() == like.dtype()) &&
           factor.size(dim) > 0 && factor.size(dim) % kDrawnTogether == 0;
  };
  for (size_t i = 0; i < adapters.size(); ++i) {
    if (!suits(adapters.a[i], 1) || !suits(adapters.b[i], 0)) return false;
  }
  return on_gpu(like) && like.element_size() == 2 && like.size(0) > 0 &&
         like.size(0) <= kMaxExtent && cuda::whole_device(like.get_device()).arch >= 80;
}

Tensor new_matrix(const Tensor& like, int64_t rows, int64_t cols, bool by_rows) {
  return by_rows ? like.new_empty({rows, cols}) : like.new_empty_strided({rows, cols}, {1, rows});
}

// With kRuns off, these only allocate.
template <bool kRuns>
Tensors adapters_forward_op(const Tensor& x, at::TensorList a, at::TensorList b,
                            at::ArrayRef<double> settings, const OptionalTensor& seed,
                            bool is_transposed, at::IntArrayRef starts, int64_t width) {
  const Adapters adapters{a, b, settings, seed.value_or(Tensor()), is_transposed};
  check_adapters(adapters, x);
  check_matrix("x", x, x, fixed_size(a[0], 1));
  for (size_t i = 0; i < adapters.size(); ++i) {
    TORCH_CHECK(starts.at(i) >= 0 && starts[i] + fixed_size(b[i], 0) <= width,
                "an adapter's B of shape ", b[i].sym_sizes(), " is wider than its result");
  }
  if (kRuns && !suit_passes(adapters, x))
    return Steps(adapters, x.scalar_type(), false).forward(x, starts, width);
  const Tensor t = x.new_empty_symint({x.sym_size(0), adapters.padded_rank()});
  const Tensor u = new_matrix(x, adapters.padded_rank(), width, is_transposed);
  if (kRuns) cuda::adapters_forward(adapters, x, starts, t, u);
  return {t, u};
}

Tensors flattened(const AdapterResults& found, bool wants_x) {
  Tensors all = found.da;
  all.insert(all.end(), found.db.begin(), found.db.end());
  if (wants_x && found.term.defined()) all.push_back(found.term);
  if (wants_x && !found.term.defined()) all.insert(all.end(), {found.dt, found.factors});
  return all;
}

template <bool kRuns>
Tensors adapters_backward_op(at::TensorList dy, const OptionalTensor& x, const OptionalTensor& t,
                             at::TensorList a, at::TensorList b, at::ArrayRef<double> settings,
                             const OptionalTensor& seed, bool is_transposed, bool wants_x,
                             bool keeps_range) {
  const Adapters adapters{a, b, settings, seed.value_or(Tensor()), is_transposed};
  const Tensor& like = dy.at(0);
  check_adapters(adapters, like);
  const int64_t cols = fixed_size(a[0], 1), rank = adapters.padded_rank();
  for (size_t i = 0; i < a.size(); ++i) check_matrix("dy", dy.at(i), like, fixed_size(b[i], 0));
  if (x) check_matrix("x", *x, like, cols);
  if (t) check_matrix("t", *t, like, rank);
  const AdapterGrads given{dy, x.value_or(Tensor()), t ? t->contiguous() : Tensor()};
  if (kRuns && (keeps_range || !suit_passes(adapters, like))) {
    const Steps steps(adapters, like.scalar_type(), false);
    return flattened(steps.backward(given, wants_x, keeps_range), wants_x);
  }
  AdapterResults found;
  for (size_t i = 0; i < a.size(); ++i) {
    if (x) found.da.push_back(a[i].new_empty_symint(a[i].sym_sizes()));
    if (t) found.db.push_back(b[i].new_empty_symint(b[i].sym_sizes()));
  }
  found.dt = like.new_empty_symint({like.sym_size(0), rank});
  const bool has_term = wants_x && adapters.has_dropout();
  if (wants_x) found.factors = new_matrix(like, rank, cols, has_term || !is_transposed);
  if (has_term) found.term = like.new_empty_symint({like.sym_size(0), cols});
  if (kRuns) cuda::adapters_backward(adapters, given, found);
  return flattened(found, wants_x);
}

}  // namespace

Tensors adapters_forward(const Adapters& adapters, const Tensor& x, at::IntArrayRef starts,
                         int64_t width, bool in_steps) {
  static const auto op =
      op_named<decltype(adapters_forward_op<true>)>("cutlass_ops::_adapters_forward");
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (in_steps) return Steps(adapters, x.scalar_type(), true).forward(x, starts, width);
  return op.call(x, adapters.a, adapters.b, adapters.settings, if_defined(adapters.seed),
                 adapters.is_transposed, starts, width);
}

AdapterResults adapters_backward(const Adapters& adapters, AdapterGrads given, bool wants_x,
                                 bool keeps_range) {
  static const auto op =
      op_named<decltype(adapters_backward_op<true>)>("cutlass_ops::_adapters_backward");
  if (is_followed(given.dy))
    return Steps(adapters, given.dy[0].scalar_type(), true).backward(given, wants_x, keeps_range);
  const Tensors all = op.call(given.dy, if_defined(given.x), if_defined(given.t), adapters.a,
                              adapters.b, adapters.settings, if_defined(adapters.seed),
                              adapters.is_transposed, wants_x, keeps_range);
  const auto db = all.begin() + given.x.defined() * adapters.size();
  const auto rest = db + given.t.defined() * adapters.size();
  AdapterResults found{{all.begin(), db}, {db, rest}};
  if (all.end() - rest == 1) found.term = *rest;
  if (all.end() - rest == 2) found.dt = rest[0], found.factors = rest[1];
  return found;
}

TORCH_LIBRARY_FRAGMENT(cutlass_ops, library) {
  const std::string adapters =
      "Tensor[] a, Tensor[] b, float[] settings, Tensor? seed, bool is_transposed, ";
  define_pass(library, "_adapters_forward",
              "(Tensor x, " + adapters + "int[] starts, int width) -> Tensor[]",
              TORCH_FN(adapters_forward_op<true>), TORCH_FN(adapters_forward_op<false>));
  define_pass(library, "_adapters_backward",
              "(Tensor[] dy, Tensor? x, Tensor? t, " + adapters +
                  "bool wants_x, bool keeps_range) -> Tensor[]",
              TORCH_FN(adapters_backward_op<true>), TORCH_FN(adapters_backward_op<false>));
  define_pass(library, "_dropped", "(Tensor x, Tensor seed, float probability, int mask) -> Tensor",
              TORCH_FN(dropped_op<true>), TORCH_FN(dropped_op<false>));
}

}  // namespace cutlass_ops
