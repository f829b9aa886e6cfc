// Launches the adapters' passes. Up to a small rank, one sweep of a large matrix serves all that is
// wanted of it. Beyond that, products on the menu are faster.
#include "kernels/passes/adapters.h"

#include <ATen/cuda/EmptyTensor.h>

#include "binding/call/backends.h"
#include "binding/call/fusion.h"
#include "binding/cuda/pass_launch.h"
#include "core/dropout.h"
#include "kernels/passes/dequantize.h"

namespace cutlass_ops::cuda {
namespace {

// A product would need the dropped values written out, so with dropout a sweep pays for longer.
constexpr int kMostSweptRank = 32, kMostSweptRankWithDropout = 64;

Dropout dropout_of(double probability, int64_t mask) {
  return {dropout_threshold(probability), uint32_t(mask)};
}

void multiply_into(const Tensor& out, const Tensor& a, const Tensor& b, const Scalar& alpha = 1) {
  gemm_into({a, b, std::nullopt, alpha, 1, out.scalar_type()}, out);
}

class AdapterLaunch : PassLaunch {
 public:
  AdapterLaunch(const Adapters& adapters, const Tensor& like)
      : PassLaunch(like), adapters_(adapters), like_(like), rows_(like.size(0)) {}

  void forward(const Tensor& x, at::IntArrayRef starts, const Tensor& t, const Tensor& u) {
    for (size_t i = 0; i < adapters_.size(); ++i) {
      const int64_t first = adapters_.first_rank(i);
      place_padded(transposed(view_at(u, first)), u.size(1), adapters_.end_rank(i) - first,
                   adapters_.b[i], starts[i]);
      jobs_.back().scale = adapters_.scale_of_u(i);
    }
    if (is_swept(adapters_.has_dropout())) {
      Sweep job = sweep_of({rows(x)}, true);
      for (int i = 0; i < job.count; ++i)
        project(job.parts[i], view_at(adapters_.a[i]), t, i, adapters_.scale_of_t(i));
      run(job);
      pad(t);
    } else {
      const Tensor factors = like_.new_empty({t.size(1), x.size(1)});
      stack_a(factors);
      if (are_alike()) {
        flush();
        return multiply_into(t, x, factors.t(), adapters_.scale_of_t(0));
      }
      pad(t);
      flush();
      for (size_t i = 0; i < adapters_.size(); ++i) {
        multiply_into(slabs_of(t, i), dropped(x, i), slabs_of(factors.t(), i),
                      adapters_.scale_of_t(i));
      }
    }
    flush();
  }

  void backward(const AdapterGrads& given, const AdapterResults& found) {
    if (found.factors.defined()) stack_a(found.factors);
    pad(found.dt);
    from_results(given, found);
    if (!found.da.empty()) from_input(given.x, found);
    if (!found.term.defined()) return;
    Expansion job{view_at(found.dt),
                  view_at(found.factors),
                  view_at(found.term),
                  rows_,
                  int(found.term.size(1)),
                  int(adapters_.size()),
                  seed()};
    for (size_t i = 0; i < adapters_.size(); ++i)
      job.parts[i] = {int(adapters_.first_rank(i)), int(adapters_.first_rank(i + 1)), dropout(i)};
    C10_CUDA_CHECK(expand(job, device, stream));
  }

 private:
  // dt, and the gradients of b.
  void from_results(const AdapterGrads& given, const AdapterResults& found) {
    if (is_swept(false)) {
      std::vector<View> parts;
      for (const Tensor& own : given.dy) parts.push_back(rows(own));
      Sweep job = sweep_of(parts, false);
      for (int i = 0; i < job.count; ++i) {
        project(job.parts[i], transposed(view_at(adapters_.b[i])), found.dt, i, adapters_.scale(i));
        if (!found.db.empty()) add_gradient(job, i, given.t, found.db[i], adapters_.scale_of_u(i));
      }
      run(job);
      return flush();
    }
    Tensors factors;
    for (const Tensor& b : adapters_.b) {
      const Tensor& own =
          factors.emplace_back(like_.new_empty({b.size(0), round_up(b.size(1), kRankStep)}));
      place_padded(view_at(own), own.size(0), own.size(1), b);
    }
    flush();
    for (size_t i = 0; i < adapters_.size(); ++i) {
      multiply_into(slabs_of(found.dt, i), given.dy[i], factors[i], adapters_.scale(i));
      if (!found.db.empty())
        multiply_into(found.db[i], given.dy[i].t(), adapters_.part_of(given.t, i),
                      adapters_.scale_of_u(i));
    }
  }

  void from_input(const Tensor& x, const AdapterResults& found) {
    if (!is_swept(adapters_.has_dropout())) {
      for (size_t i = 0; i < adapters_.size(); ++i)
        multiply_into(found.da[i], adapters_.part_of(found.dt, i).t(), dropped(x, i));
      return;
    }
    Sweep job = sweep_of({rows(x)}, true);
    for (int i = 0; i < job.count; ++i) add_gradient(job, i, found.dt, found.da[i]);
    run(job);
    flush();
  }

  bool is_swept(bool drops) const {
    return std::all_of(adapters_.a.begin(), adapters_.a.end(), [&](const Tensor& own) {
      return own.size(0) <= (drops ? kMostSweptRankWithDropout : kMostSweptRank);
    });
  }

  bool are_alike() const {
    for (size_t i = 0; i < adapters_.size(); ++i) {
      if (adapters_.scale(i) != adapters_.scale(0)) return false;
    }
    return !adapters_.has_dropout();
  }

  const int64_t* seed() const {
    return adapters_.has_dropout() ? adapters_.seed.const_data_ptr<int64_t>() : nullptr;
  }

  Dropout dropout(size_t i) const { return dropout_of(adapters_.dropout(i), adapters_.mask(i)); }

  Tensor dropped(const Tensor& x, size_t i) const {
    if (adapters_.dropout(i) == 0) return x;
    const Tensor result = x.new_empty(x.sizes());
    drop_into(x, adapters_.seed, adapters_.dropout(i), adapters_.mask(i), result);
    return result;
  }

  Tensor slabs_of(const Tensor& thin, size_t i) const {
    return thin.slice(1, adapters_.first_rank(i), adapters_.first_rank(i + 1));
  }

  // Of the one input, or else of each one's result.
  Sweep sweep_of(at::ArrayRef<View> matrices, bool is_input) {
    Sweep job{{}, int(adapters_.size()), rows_, 0, is_input ? seed() : nullptr};
    for (int i = 0; i < job.count; ++i) {
      job.parts[i] = {matrices[is_input ? 0 : i],
                      int(is_input ? adapters_.a[i].size(1) : adapters_.b[i].size(0)),
                      int(adapters_.rank(i)), is_input ? dropout(i) : Dropout{}};
    }
    job.divide_rows(whole_device(device).sm_count);
    return job;
  }

  void run(const Sweep& job) { C10_CUDA_CHECK(sweep(job, device, stream)); }

  View partial_sums(int64_t count, int64_t rows, int64_t cols) {
    partials_.push_back(
        at::detail::empty_cuda({count, rows, cols}, at::kFloat, like_.device(), std::nullopt));
    return {partials_.back().mutable_data_ptr(), cols, 1, rows * cols};
  }

  void project(SweepPart& part, const View& factor, const Tensor& thin, size_t i, float scale) {
    const int count = ceil_div(part.cols, kSweptColumns), rank = round_up(part.rank, kRankStep);
    const View sums = partial_sums(count, rows_, rank);
    part.factor = factor;
    part.projection = static_cast<float*>(sums.data);
    jobs_.push_back({view_at(thin, 0, adapters_.first_rank(i)), rows_, rank, sums, count, 0, 0,
                     rows_, part.rank, scale});
  }

  void add_gradient(Sweep& job, size_t i, const Tensor& thin, const Tensor& gradient,
                    float scale = 1) {
    SweepPart& part = job.parts[i];
    const int count = ceil_div(rows_, job.rows_of_block), rank = round_up(part.rank, kRankStep);
    const View sums = part.projection ? partial_sums(count, part.cols, rank)
                                      : partial_sums(count, rank, part.cols);
    part.thin = view_at(thin, 0, adapters_.first_rank(i));
    part.gradient = static_cast<float*>(sums.data);
    const int rows = gradient.size(0), cols = gradient.size(1);
    jobs_.push_back({view_at(gradient), rows, cols, sums, count, 0, 0, rows, cols, scale});
  }

  // The columns after the last adapter's slabs.
  void pad(const Tensor& thin) {
    const int first = adapters_.first_rank(adapters_.size());
    jobs_.push_back({view_at(thin, 0, first), rows_, int(thin.size(1)) - first});
  }

  void stack_a(const Tensor& factors) {
    for (size_t i = 0; i < adapters_.size(); ++i) {
      const int64_t first = adapters_.first_rank(i);
      place_padded(view_at(factors, first), adapters_.end_rank(i) - first, factors.size(1),
                   adapters_.a[i]);
    }
  }

  void place_padded(const View& to, int rows, int cols, const Tensor& matrix, int first_row = 0) {
    const View from = view_at(matrix);
    const int from_rows = matrix.size(0), from_cols = matrix.size(1);
    jobs_.push_back(to.col_stride == 1
                        ? Placement{to, rows, cols, from, 1, first_row, 0, from_rows, from_cols}
                        : Placement{transposed(to), cols, rows, transposed(from), 1, 0, first_row,
                                    from_cols, from_rows});
  }

  // Runs the placements that have been asked for.
  void flush() {
    for (size_t first = 0; first < jobs_.size(); first += kMaxPlacements) {
      const int count = std::min<size_t>(kMaxPlacements, jobs_.size() - first);
      C10_CUDA_CHECK(place(jobs_.data() + first, count, device, stream));
    }
    jobs_.clear();
    partials_.clear();
  }

  const Adapters& adapters_;
  const Tensor& like_;
  const int rows_;
  std::vector<Placement> jobs_;
  Tensors partials_;
};

}  // namespace

void adapters_forward(const Adapters& adapters, const Tensor& x, at::IntArrayRef starts,
                      const Tensor& t, const Tensor& u) {
  AdapterLaunch(adapters, x).forward(x, starts, t, u);
}

void adapters_backward(const Adapters& adapters, const AdapterGrads& given,
                       const AdapterResults& found) {
  AdapterLaunch(adapters, given.dy[0]).backward(given, found);
}

void drop_into(const Tensor& x, const Tensor& seed, double probability, int64_t mask,
               const Tensor& result) {
  const PassLaunch launch(x);
  C10_CUDA_CHECK(drop(view_at(x), view_at(result), x.size(0), x.size(1),
                      seed.const_data_ptr<int64_t>(), dropout_of(probability, mask), launch.device,
                      launch.stream));
}

void dequantize_into(const Tensor& codes, at::TensorList packing, const Tensor& result) {
  const PassLaunch launch(result);
  const auto floats = [&](Packing place) {
    return place < packing.size() ? packing[place].const_data_ptr<float>() : nullptr;
  };
  const Dequantization job{codes.const_data_ptr<uint8_t>(),
                           floats(kLevels),
                           packing[kScales].const_data_ptr(),
                           floats(kScaleLevels),
                           floats(kOuterScales),
                           floats(kOffset),
                           __builtin_ctzll(result.numel() / packing[kScales].numel()),
                           result.numel(),
                           view_at(result)};
  C10_CUDA_CHECK(dequantize(job, launch.device, launch.stream));
}

}  // namespace cutlass_ops::cuda
