// The operators that allocate or change a tensor's metadata, which a CPU kernel cannot do through a view.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "memory.h"

namespace pretend {
using c10::IntArrayRef;
using std::optional;

constexpr c10::DispatchKeySet CUDA_KEYS(c10::DispatchKey::CUDA);

void check_is_ours(optional<Device> device) {
  TORCH_CHECK(
      !device || !device->has_index() || device->index() == current_index,
      "allocation on another rank's device: ", *device);
}

Tensor empty(
    IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout>, optional<Device> device,
    optional<bool> /*pin_memory*/, optional<at::MemoryFormat> format) {
  check_is_ours(device);
  return at::detail::empty_generic(size, &device_allocator, CUDA_KEYS, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(
    IntArrayRef size, IntArrayRef stride, optional<at::ScalarType> dtype, optional<at::Layout>,
    optional<Device> device, optional<bool> /*pin_memory*/) {
  check_is_ours(device);
  return at::detail::empty_strided_generic(
      size, stride, &device_allocator, CUDA_KEYS, c10::dtype_or_default(dtype));
}

const Tensor& resize_(const Tensor& self, IntArrayRef size, optional<at::MemoryFormat> format) {
  if (self.sizes() != size) {
    self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
    grow(self, (self.storage_offset() + self.numel()) * self.itemsize());
  }
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return self;
}

Tensor& set_range(Tensor& self, c10::Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  auto* impl = self.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  impl->set_storage_offset(offset);
  if (stride.data()) {
    impl->set_sizes_and_strides(size, stride);
  } else {
    impl->set_sizes_contiguous(size);
  }
  return self;
}

Tensor& set_storage(Tensor& self, c10::Storage storage) {
  int64_t elements = storage.nbytes() / self.itemsize();
  return set_range(self, storage, 0, {elements}, {1});
}

Tensor& set_tensor(Tensor& self, const Tensor& source) {
  return set_range(self, source.storage(), source.storage_offset(), source.sizes(), source.strides());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  c10::SetAllocator(c10::kCUDA, &device_allocator);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize_);
  library.impl("set_.source_Storage_storage_offset", set_range);
  library.impl("set_.source_Storage", set_storage);
  library.impl("set_.source_Tensor", set_tensor);
  library.impl("is_set_to", at::native::is_set_to);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("record_stream", [](Tensor&, c10::Stream) {});
}
}  // namespace pretend
