// What CUDA kernels refuse and CPU kernels accept, and which of them make the host wait.
#pragma once
#include <ATen/core/function_schema.h>

#include <set>

#include "state.h"

namespace pretend {
using Arguments = c10::ArrayRef<c10::IValue>;

std::vector<Tensor> tensors_in(const c10::IValue& value) {
  std::vector<Tensor> found;
  if (value.isTensor() && value.toTensor().defined()) found.push_back(value.toTensor());
  if (value.isList())
    for (auto& item : value.toListRef())
      for (auto& tensor : tensors_in(item)) found.push_back(tensor);
  return found;
}

bool may_be_on_host(const std::string& op, const c10::Argument& argument, const Tensor& tensor) {
  if (op == "aten::index" || op == "aten::_index_put_impl_")
    if (argument.name() == "indices") return true;
  bool written = argument.alias_info() && argument.alias_info()->isWrite();
  // A host scalar is passed by value, but fused optimizers read their step counts on the device.
  return tensor.dim() == 0 && !written && !op.starts_with("c10d::") && argument.name() != "state_steps";
}

void check_arguments(const c10::FunctionSchema& schema, Arguments values) {
  auto& op = schema.name();
  for (size_t i = 0; i < values.size(); i++) {
    auto& argument = schema.arguments()[i];
    TORCH_CHECK(!values[i].isGenerator(), "Expected a 'cuda' device type for generator but found 'cpu'");
    for (auto& tensor : tensors_in(values[i])) {
      if (!tensor.is_cuda()) {
        TORCH_CHECK(
            may_be_on_host(op, argument, tensor),
            "Expected all tensors to be on the same device, but ", op, " got ", argument.name(), " on cpu");
        continue;
      }
      TORCH_CHECK(tensor.device() == current_device(), op, ": a tensor is on another rank's device");
      TORCH_CHECK(!tensor.numel() || tensor.storage().nbytes(), op, ": illegal memory access (freed storage)");
    }
  }
}

// These return a value to the host, read an error code, or have a result whose size depends on the data.
const std::set<std::string> ALWAYS_WAIT{
    "aten::_linalg_eigh", "aten::_linalg_svd", "aten::_local_scalar_dense", "aten::_unique2",
    "aten::bincount",     "aten::equal",       "aten::masked_select",       "aten::nonzero",
    "aten::unique_dim",   "aten::unique_consecutive"};

bool makes_host_wait(const std::string& op, Arguments values) {
  if (op == "aten::repeat_interleave") return values.back().isNone();  // no output_size
  // Only bf16 has a grouped kernel. Other types loop over the groups, whose ends the host must read.
  if (op == "aten::_grouped_mm") return values[0].toTensor().scalar_type() != at::kBFloat16;
  return ALWAYS_WAIT.contains(op);
}
}  // namespace pretend
