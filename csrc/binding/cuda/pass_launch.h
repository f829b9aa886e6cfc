// What the launch of a pass holds: its device, its stream, and copies of what it cannot read.
#pragma once

#include <c10/cuda/CUDAGuard.h>

#include "binding/call/arguments.h"
#include "kernels/passes/block.h"

namespace cutlass_ops::cuda {

inline View view_at(const Tensor& matrix, int64_t row = 0, int64_t col = 0) {
  char* const data = static_cast<char*>(const_cast<void*>(matrix.const_data_ptr()));
  return {data + (row * matrix.stride(0) + col * matrix.stride(1)) * matrix.element_size(),
          matrix.stride(0), matrix.stride(1), 0, *dtype_of(matrix.scalar_type())};
}

template <class T>
const T* data_of(const OptionalTensor& tensor) {
  return tensor ? tensor->const_data_ptr<T>() : nullptr;
}

class PassLaunch {
 public:
  explicit PassLaunch(const Tensor& result)
      : guard_(result.device()), device(result.get_device()) {}

  View rows(const Tensor& given) {
    if (!given.defined()) return {};
    const Tensor& tensor =
        readable(given.is_contiguous() ? given : given.reshape({-1, given.size(-1)}));
    return {const_cast<void*>(tensor.const_data_ptr()),
            tensor.is_contiguous() ? tensor.size(-1) : tensor.stride(0), 1, 0,
            *dtype_of(tensor.scalar_type())};
  }

  // From its head `first` on.
  HeadsView heads(const Tensor& given, int64_t first = 0) {
    if (!given.defined()) return {};
    const Tensor& tensor = readable(given);
    const auto stride = [&](int dim) { return tensor.size(dim) == 1 ? 0 : tensor.stride(dim); };
    char* const data = static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
    return {data + first * stride(2) * tensor.element_size(), stride(0), stride(1), stride(2),
            *dtype_of(tensor.scalar_type())};
  }

  // For the gradient of a gain, if that is wanted.
  PartialSums partials(const Tensor& dgain, int count) {
    if (!dgain.defined()) return {};
    kept_.push_back(dgain.new_empty({count, dgain.size(0)}, at::kFloat));
    return {kept_.back().mutable_data_ptr<float>(), count, rows(dgain)};
  }

 private:
  const Tensor& readable(const Tensor& tensor) {
    bool suits = tensor.stride(-1) == 1 && address_of(tensor) % kVectorBytes == 0;
    for (int dim = 0; dim + 1 < tensor.dim(); ++dim)
      suits &=
          tensor.size(dim) == 1 || tensor.stride(dim) * tensor.element_size() % kVectorBytes == 0;
    return kept_.emplace_back(suits ? tensor : tensor.clone(at::MemoryFormat::Contiguous));
  }

  const c10::cuda::CUDAGuard guard_;
  c10::SmallVector<Tensor, 20> kept_;

 public:
  const int device;
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
};

}  // namespace cutlass_ops::cuda
