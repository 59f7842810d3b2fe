// Device memory and pinned memory, both from malloc, and views of one tensor from the other side.
#pragma once
#include <c10/core/CPUAllocator.h>

#include <bit>
#include <cstring>
#include <map>
#include <mutex>

#include "state.h"

namespace pretend {
int64_t capacity = 0;
std::atomic<int64_t> allocated{0}, peak{0};

void charge(int64_t bytes) {
  TORCH_CHECK_WITH(
      OutOfMemoryError, allocated + bytes <= capacity, "CUDA out of memory. Tried to allocate ", bytes, " bytes.");
  peak = std::max<int64_t>(peak, allocated += bytes);
}

// A block starts with its size, in a header that keeps the data aligned.
constexpr size_t HEADER = 64;

char* new_block(size_t bytes) {
  auto* block = static_cast<char*>(aligned_alloc(HEADER, HEADER + (bytes + HEADER - 1) / HEADER * HEADER));
  *reinterpret_cast<int64_t*>(block) = bytes;
  memset(block + HEADER, 0xff, bytes);  // NaN in every float type, so reading before writing shows
  return block;
}

struct BlockAllocator : c10::Allocator {
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
};

struct DeviceAllocator : BlockAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    if (!bytes) return {nullptr, current_device()};
    charge(bytes);
    char* block = new_block(bytes);
    return {block + HEADER, block, release, current_device()};
  }
  static void release(void* block) {
    allocated -= *static_cast<int64_t*>(block);
    free(block);
  }
} device_allocator;

std::mutex pinned_mutex;
// What each block holds, and what it locks. Never destroyed: tensors outlive static objects.
auto& pinned_sizes = *new std::map<const char*, std::pair<size_t, size_t>>;

int64_t locked = 0, most_locked = 0;

// torch's allocator locks the next power of two, and registering locks whole pages.
void note_pinned(const char* start, size_t bytes, size_t locks) {
  std::lock_guard lock(pinned_mutex);
  pinned_sizes[start] = {bytes, locks};
  most_locked = std::max(most_locked, locked += locks);
}

void forget_pinned(const char* start) {
  std::lock_guard lock(pinned_mutex);
  locked -= pinned_sizes.at(start).second;
  pinned_sizes.erase(start);
}

struct PinnedAllocator : BlockAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    if (!bytes) return {nullptr, Device(c10::kCPU)};
    char* block = new_block(bytes);
    note_pinned(block + HEADER, bytes, std::bit_ceil(bytes));
    return {block + HEADER, block, release, Device(c10::kCPU)};
  }
  static void release(void* block) {
    forget_pinned(static_cast<char*>(block) + HEADER);
    free(block);
  }
} pinned_allocator;

bool is_pinned(const void* pointer) {
  auto* address = static_cast<const char*>(pointer);
  std::lock_guard lock(pinned_mutex);
  auto after = pinned_sizes.upper_bound(address);
  if (after == pinned_sizes.begin()) return false;
  auto [start, sizes] = *std::prev(after);
  return address < start + sizes.first;
}

void reallocate(c10::StorageImpl& storage, size_t bytes) {
  auto data = device_allocator.allocate(bytes);
  if (size_t kept = std::min(bytes, storage.nbytes())) memcpy(data.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
}

void grow(const Tensor& tensor, size_t bytes) {
  if (bytes > tensor.storage().nbytes()) reallocate(*tensor.storage().unsafeGetStorageImpl(), bytes);
}

// Keeps the storage behind a view alive.
struct Borrowed {
  c10::Storage storage;
  int64_t charged;
  static void release(void* self) {
    allocated -= static_cast<Borrowed*>(self)->charged;
    delete static_cast<Borrowed*>(self);
  }
};

Tensor view_from(Device device, const Tensor& tensor) {
  int64_t bytes = tensor.storage().nbytes(), charged = device.is_cuda() ? bytes : 0;
  charge(charged);
  auto* borrowed = new Borrowed{tensor.storage(), charged};
  c10::DataPtr data(const_cast<void*>(tensor.storage().data()), borrowed, Borrowed::release, device);
  c10::Allocator* allocator = device.is_cuda() ? &device_allocator : c10::GetCPUAllocator();
  auto view = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t(), bytes, std::move(data), allocator, /*resizable=*/true),
      c10::DispatchKeySet(device.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU),
      tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return view;
}

// The same memory as a CPU tensor, for a CPU kernel to work on.
Tensor host_view(const Tensor& tensor) { return view_from(Device(c10::kCPU), tensor); }

// A CPU kernel's new result becomes the device's, and counts against its memory.
Tensor adopt(const Tensor& result) { return view_from(current_device(), result); }

// True of a host view too: gloo's futures hand those to DDP, where NCCL's would hold device tensors.
bool in_device_memory(const Tensor& tensor) {
  auto* borrowed = tensor.storage().data_ptr().cast_context<Borrowed>(Borrowed::release);
  return tensor.is_cuda() || (borrowed && borrowed->storage.device().is_cuda());
}
}  // namespace pretend
