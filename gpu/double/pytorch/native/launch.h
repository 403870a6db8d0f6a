// One operator's run on the card: CPU tensors that alias its device memory, and what it touched.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <cstring>
#include <vector>

#include "card.h"

class Launch {
 public:
  Launch(const char* name, bool takes_cpu_tensors)
      : name_(name), takes_cpu_tensors_(takes_cpu_tensors) {}

  // The card of the arguments, or else the thread's.
  c10::Device device() const {
    return {at::kCUDA, index_ < 0 ? c10::cuda::current_device() : index_};
  }

  c10::cuda::CUDAStream stream() const {
    return c10::cuda::getCurrentCUDAStream(device().index());
  }

  bool is_sparse() const { return is_sparse_; }

  void place_on(c10::Device device) {
    if (index_ < 0) index_ = device.index();
  }

  // The CPU tensor that stands for an argument. Its bytes are only valid after `begin`.
  at::Tensor alias(const at::Tensor& tensor, bool writes) {
    if (!tensor.defined()) return tensor;
    if (!tensor.is_cuda()) {
      const bool is_scalar = tensor.dim() == 0 && !writes;
      TORCH_CHECK(takes_cpu_tensors_ || is_scalar, kMixed, "cuda and cpu, in ", name_);
      return tensor;
    }
    place_on(tensor.device());
    TORCH_CHECK(index_ == tensor.get_device(), kMixed, "two cards, in ", name_);
    if (tensor.is_sparse()) {
      TORCH_CHECK(!writes, "the simulated card cannot write a sparse tensor, as ", name_, " does");
      is_sparse_ = true;
      return at::_sparse_coo_tensor_unsafe(
          alias(tensor._indices(), false), alias(tensor._values(), false), tensor.sizes(),
          tensor.options().device(at::kCPU), tensor.is_coalesced());
    }
    const Pair pair{tensor, dense_alias(tensor)};
    if (writes) {
      written_.push_back(pair);
    } else {
      note_access(tensor, false);
    }
    return pair.on_cpu;
  }

  // The alias of a new result, so that its bytes need not be made on the host first.
  at::Tensor fresh(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) {
    return alias(allocate(sizes, strides, dtype), true);
  }

  // Lets all that precedes the kernel on its stream take effect.
  void begin() const { card_begin_kernel(device().index(), stream().stream()); }

  // The device tensor for what the CPU kernel returned.
  at::Tensor result(const at::Tensor& on_cpu) {
    if (!on_cpu.defined() || on_cpu.is_cuda()) return on_cpu;
    for (const Pair& pair : pairs_) {
      if (pair.on_cpu.is_same(on_cpu)) return pair.on_card;
    }
    if (on_cpu.is_sparse()) {
      return at::_sparse_coo_tensor_unsafe(
          result(on_cpu._indices().contiguous()), result(on_cpu._values().contiguous()),
          on_cpu.sizes(), on_cpu.options().device(device()), on_cpu.is_coalesced());
    }
    at::Tensor on_card = allocate(on_cpu.sizes(), on_cpu.strides(), on_cpu.scalar_type());
    written_.push_back({on_card, on_cpu});
    return on_card;
  }

  // Brings the results to the card, and tells the machine what the kernel did.
  void end(double operations) {
    for (const auto& [on_card, on_cpu] : written_) {
      const size_t bytes = extent_bytes(on_cpu);
      // The CPU kernel may have resized an `out=` tensor, and moved it off the card.
      if (on_card.sizes() != on_cpu.sizes() || on_card.strides() != on_cpu.strides()) {
        on_card.resize_({static_cast<int64_t>(bytes / on_cpu.itemsize())});
        on_card.as_strided_(on_cpu.sizes(), on_cpu.strides());
        begin();
      }
      if (bytes == 0) continue;
      void* target = locate(on_card.const_data_ptr(), bytes);
      if (target != on_cpu.const_data_ptr()) std::memcpy(target, on_cpu.const_data_ptr(), bytes);
      note_access(on_card, true);
    }
    card_end_kernel(device().index(), stream().stream(), name_, operations, accesses_.data(),
                    accesses_.size());
  }

 private:
  static constexpr char kMixed[] = "Expected all tensors to be on the same device, but found ";

  struct Pair {
    at::Tensor on_card;
    at::Tensor on_cpu;
  };

  // From the first element to the end of the last.
  static size_t extent_bytes(const at::Tensor& tensor) {
    if (tensor.numel() == 0) return 0;
    size_t last = 0;
    for (int dim = 0; dim < tensor.dim(); dim++) {
      last += (tensor.size(dim) - 1) * tensor.stride(dim);
    }
    return (last + 1) * tensor.itemsize();
  }

  void* locate(const void* address, size_t bytes) const {
    void* place = card_locate(address, bytes);
    TORCH_CHECK(place, "CUDA error: an illegal memory access was encountered, in ", name_);
    return place;
  }

  // From PyTorch's own caching allocator, whose last user of the block may have a copy queued.
  at::Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) const {
    at::Tensor tensor = at::empty_strided(sizes, strides, at::device(device()).dtype(dtype));
    begin();
    return tensor;
  }

  // Arguments that are one tensor, or share a storage, do so on the CPU too: kernels check that.
  at::Tensor dense_alias(const at::Tensor& tensor) {
    c10::Storage storage;
    for (const Pair& pair : pairs_) {
      if (pair.on_card.is_same(tensor)) return pair.on_cpu;
      if (pair.on_card.is_alias_of(tensor)) storage = pair.on_cpu.storage();
    }
    if (!storage) {
      const size_t bytes = tensor.storage().nbytes();
      void* place = bytes || tensor.numel() ? locate(tensor.storage().data(), bytes) : nullptr;
      storage = c10::Storage({}, bytes, at::DataPtr(place, at::kCPU), c10::GetCPUAllocator(),
                             /*resizable=*/true);
    }
    at::Tensor on_cpu = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
    on_cpu.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                        tensor.storage_offset());
    on_cpu._set_conj(tensor.is_conj());
    on_cpu._set_neg(tensor.is_neg());
    pairs_.push_back({tensor, on_cpu});
    return on_cpu;
  }

  void note_access(const at::Tensor& tensor, bool writes) {
    if (tensor.numel()) accesses_.push_back({tensor.const_data_ptr(), extent_bytes(tensor), writes});
  }

  const char* name_;
  bool takes_cpu_tensors_;
  bool is_sparse_ = false;
  c10::DeviceIndex index_ = -1;
  std::vector<Pair> pairs_;
  std::vector<Pair> written_;
  std::vector<CardAccess> accesses_;
};
