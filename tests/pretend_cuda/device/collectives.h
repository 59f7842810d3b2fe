// gloo carries every collective. Those on device tensors are held to NCCL's rules, and all are reported.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>

#include "rules.h"

namespace pretend {
const std::set<at::ScalarType> NOT_IN_NCCL{at::kShort, at::kUInt16, at::kUInt32, at::kUInt64};

void check_for_nccl(const Tensor& tensor) {
  TORCH_CHECK(tensor.is_non_overlapping_and_dense(), "NCCL: Tensors must be contiguous");
  TORCH_CHECK(!NOT_IN_NCCL.contains(tensor.scalar_type()), "NCCL lacks ", tensor.scalar_type());
}

void report_collective(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  bool on_device = false;
  std::string dtype;
  int64_t largest = 0;
  for (auto& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    int64_t bytes = 0;
    for (auto& tensor : tensors_in(argument)) {
      if (tensor.is_cuda()) check_for_nccl(tensor);
      on_device |= tensor.is_cuda();
      dtype = c10::toString(tensor.scalar_type());
      bytes += tensor.nbytes();
    }
    largest = std::max(largest, bytes);
  }
  report(on_device ? "nccl" : "gloo", op.schema().name(), dtype, largest);
  c10::DispatchKeySet remaining(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  op.redispatchBoxed(keys & remaining, stack);
}
}  // namespace pretend
