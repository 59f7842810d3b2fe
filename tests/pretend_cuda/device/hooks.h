// What torch's core asks of its CUDA library. It asks once, which is why this is loaded before torch.
#pragma once
#include <ATen/detail/CUDAHooksInterface.h>

#include "memory.h"

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex index) const override { return index == pretend::current_index; }
  bool isPinnedPtr(const void* pointer) const override { return pretend::is_pinned(pointer); }
  Allocator* getPinnedMemoryAllocator() const override { return &pretend::pinned_allocator; }
  Allocator* getCUDADeviceAllocator() const override { return &pretend::device_allocator; }
  DeviceIndex current_device() const override { return pretend::current_index; }
  DeviceIndex getCurrentDevice() const override { return pretend::current_index; }
  DeviceIndex deviceCount() const override { return pretend::MAX_DEVICES; }
  int getNumGPUs() const override { return pretend::MAX_DEVICES; }
};

REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at
