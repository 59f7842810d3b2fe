// Copies between host and device. An asynchronous copy to the host reads as NaN until the host waits for it.
#pragma once
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/copy_native.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

#include "memory.h"

namespace pretend {
struct PendingCopy {
  Tensor destination, values;
};
std::mutex pending_mutex;
auto& pending_copies = *new std::vector<PendingCopy>;

void finish_copies() {
  std::vector<PendingCopy> due;
  {
    std::lock_guard lock(pending_mutex);
    due.swap(pending_copies);
  }
  c10::NoGradGuard no_grad;
  for (auto& copy : due) at::native::copy_(copy.destination, copy.values, false);
}

void host_sync(const std::string& cause) {
  finish_copies();
  report("sync", cause);
}

bool awaits_a_copy(const Tensor& tensor) {
  std::lock_guard lock(pending_mutex);
  return std::any_of(pending_copies.begin(), pending_copies.end(), [&](auto& copy) {
    return copy.destination.storage().data() == tensor.storage().data();
  });
}

void defer_copy(const Tensor& destination, const Tensor& source) {
  Tensor values = source.clone();
  if (destination.is_floating_point()) destination.fill_(NAN);
  std::lock_guard lock(pending_mutex);
  pending_copies.push_back({destination, values});
}

Tensor& copy_(Tensor& destination, const Tensor& source, bool non_blocking) {
  if (!destination.numel()) return destination;
  c10::NoGradGuard no_grad;
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  Tensor to = host_view(destination), from = host_view(source);
  bool to_device = in_device_memory(destination), from_device = in_device_memory(source);
  if (to_device && !from_device) {
    if (!non_blocking) host_sync("blocking copy to the device");
    if (awaits_a_copy(source)) finish_copies();  // the stream would order the two
  } else if (from_device && !to_device) {
    if (non_blocking && is_pinned(destination.storage().data())) {
      defer_copy(to, from);
      return destination;
    }
    host_sync(non_blocking ? "copy to pageable memory" : "blocking copy to the host");
  }
  at::native::copy_(to, from, false);
  return destination;
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) { library.impl("copy_", copy_); }
}  // namespace pretend
