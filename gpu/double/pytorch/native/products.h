// The operators whose arithmetic costs modelled time, and can be skipped: matrix products and
// fused attention. Their arguments are already aliases on the CPU.
#pragma once

#include <ATen/core/stack.h>
#include <c10/util/strides.h>

#include "launch.h"

enum class Product { kNone, kMatmul, kMatmulWithAddend, kAttention, kAttentionBackward, kGrouped };

namespace products {

// What a skipped product is full of. It keeps losses and gradients finite, and not zero.
constexpr double kSkipped = 1e-3;

inline double attention_operations(const at::Tensor& query, const at::Tensor& key, bool is_causal) {
  return (is_causal ? 2.0 : 4.0) * query.numel() * key.size(-2);
}

// Floating-point operations, with a multiplication and an addition counted as two.
inline double operations(Product product, c10::ArrayRef<c10::IValue> arguments) {
  const auto tensor = [&](size_t at) { return arguments[at].toTensor(); };
  switch (product) {
    case Product::kMatmul: return 2.0 * tensor(0).numel() * tensor(1).size(-1);
    case Product::kMatmulWithAddend: return 2.0 * tensor(1).numel() * tensor(2).size(-1);
    case Product::kGrouped: {  // Each column of a flat second factor meets only one group.
      const int64_t groups = tensor(0).dim() > tensor(1).dim() ? tensor(0).size(0) : 1;
      return 2.0 * tensor(0).numel() / groups * tensor(1).size(-1);
    }
    case Product::kAttention:
      return attention_operations(tensor(0), tensor(1), arguments[4].toBool());
    case Product::kAttentionBackward:  // Five products, where the forward has two.
      return 2.5 * attention_operations(tensor(1), tensor(2), arguments[7].toBool());
    default: return 0;
  }
}

// Results of the right shapes, for none of the work.
inline torch::jit::Stack skip(Product product, c10::ArrayRef<c10::IValue> arguments,
                              Launch& launch) {
  const auto tensor = [&](size_t at) { return arguments[at].toTensor(); };
  const auto contiguous = [&](at::IntArrayRef sizes, at::ScalarType dtype) {
    return launch.fresh(sizes, c10::contiguous_strides(sizes), dtype).fill_(kSkipped);
  };
  const auto like = [&](const at::Tensor& model) {
    if (!model.is_non_overlapping_and_dense()) return contiguous(model.sizes(), model.scalar_type());
    return launch.fresh(model.sizes(), model.strides(), model.scalar_type()).fill_(kSkipped);
  };
  if (product == Product::kAttention) {
    return {like(tensor(0)), contiguous(tensor(0).sizes().slice(0, 3), at::kFloat)};
  }
  if (product == Product::kAttentionBackward) {
    return {like(tensor(1)), like(tensor(2)), like(tensor(3))};
  }
  const size_t left = product == Product::kMatmulWithAddend ? 1 : 0;
  std::vector<int64_t> sizes = tensor(left).sizes().vec();
  sizes.back() = tensor(left + 1).size(-1);
  if (product == Product::kGrouped && tensor(1).dim() == 2) {
    if (sizes.size() == 3) sizes.erase(sizes.begin());
    else sizes.insert(sizes.begin(), tensor(2).size(0));
  }
  const bool has_out = arguments.size() > left + 2 && arguments.back().isTensor();
  if (has_out) return {arguments.back().toTensor().resize_(sizes).fill_(kSkipped)};
  return {contiguous(sizes, tensor(left).scalar_type())};
}

}  // namespace products
