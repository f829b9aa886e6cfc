// What a layer's weights may come with: low-rank adapters, and the packing of 4-bit codes.
#pragma once

#include "binding/layers/weight.h"
#include "binding/ops/ops.h"

namespace cutlass_ops::layers {

// Some weights of a layer that multiply one input, from its weight `first` on.
struct Group {
  size_t first;
  at::TensorList matrices;
};

// With none, each member does nothing.
class Attachments {
 public:
  Attachments() = default;
  // Each list is empty or has entries for every weight: A and B, Adapters::Setting, and Packing.
  // The last is for Inputs.
  Attachments(const OptionalTensors& factors, at::ArrayRef<double> settings,
              const OptionalTensors& packings, at::TensorList quantized);

  bool empty() const { return factors_.empty() && packings_.empty(); }
  bool has_adapters() const { return !factors_.empty(); }
  at::TensorList factors() const { return factors_; }

  at::TensorList take_quantized() { return std::exchange(quantized_, {}); }

  // Checks the lists, and draws the seed of the call's masks. x is as the products read it.
  void begin(const Tensor& x, size_t weights);
  // A packed weight of that width as rows of bytes, and any other as it is.
  Tensor as_matrix(size_t place, const Tensor& weight, const c10::SymInt& width) const;
  // The matrices for one product. Nothing keeps those that it dequantizes.
  Tensors dense(const Group& group, bool is_backward = false) const;

  // Whether a gradient is wanted of an adapter of those weights, and whether that needs the input.
  bool trains(size_t first, size_t count) const;
  bool needs_input(size_t first, size_t count) const { return wants(first, count, 0); }

  // What the adapters add to the group's product.
  Addend forward(const Group& group, const Tensor& x, bool in_steps = false);
  // x with that, for a layer that runs in steps.
  Operand in_steps(const Group& group, const Tensor& x) {
    return {x, {}, {}, {}, forward(group, x, true)};
  }
  // And to its dgrad, if that is wanted. It also finds the factors' gradients.
  Addend backward(const Group& group, at::ArrayRef<Operand> grads, const Tensor& x, bool wants_x);

  // For the node, which saves the tensors and keeps the rest.
  Tensors release_tensors();
  // Takes those from the end of `saved`, and its factors' places from the end of `wanted`.
  void restore(Tensors& saved, std::vector<bool>& wanted);
  // After that, of the factors.
  Tensors& gradients() { return gradients_; }
  std::string spelled() const;

 private:
  struct Adapted;

  bool wants(size_t first, size_t count, size_t factor) const;

  Tensors factors_, packings_;
  Tensors kept_;  // for each group its t, by its first weight, and then the seed
  Tensors gradients_;
  at::TensorList quantized_;
  std::vector<double> settings_;
  std::vector<bool> wanted_;
  ScalarType dtype_ = at::kFloat;
  bool keeps_range_ = false, x_has_history_ = false;
};

// Defines a layer's op, and an overload that has the lists of its attachments first.
template <auto kLayer, class... Others>
void define_layer(torch::Library& library, const std::string& name, const std::string& arguments,
                  Tensor (*)(Attachments, Others...)) {
  define_composite(
      library, name.c_str(), "(" + arguments + ") -> Tensor",
      +[](Others... others) { return kLayer({}, others...); });
  define_composite(
      library, (name + ".attached").c_str(),
      "(Tensor?[] factors, float[] settings, Tensor?[] packings, Tensor[] quantized, " + arguments +
          ") -> Tensor",
      +[](const OptionalTensors& factors, at::ArrayRef<double> settings,
          const OptionalTensors& packings, at::TensorList quantized, Others... others) {
        return kLayer({factors, settings, packings, quantized}, others...);
      });
}

}  // namespace cutlass_ops::layers
