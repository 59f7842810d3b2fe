// Every other operator: check it as CUDA would, then run the CPU's kernel on the same memory.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "copies.h"
#include "rules.h"

namespace pretend {
thread_local int kernel_depth = 0;

template <typename Convert>
c10::IValue map_tensors(const c10::IValue& value, Convert convert) {
  if (value.isTensor() && value.toTensor().defined()) return convert(value.toTensor());
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), convert));
  return list;
}

// One call's tensors and their host views. A tensor passed twice has one view, so in-place kernels see that.
class HostViews {
  std::vector<std::pair<Tensor, Tensor>> pairs;

 public:
  Tensor to_host(const Tensor& tensor) {
    if (!tensor.is_cuda()) return tensor;
    for (auto& [original, view] : pairs)
      if (original.is_same(tensor)) return view;
    return pairs.emplace_back(tensor, host_view(tensor)).second;
  }

  Tensor to_device(const Tensor& result) {
    for (auto& [original, view] : pairs)
      if (view.is_same(result)) return original;
    return adopt(result);
  }

  // A kernel may resize its `out=` argument.
  void carry_back_resizes() {
    for (auto& [original, view] : pairs) {
      bool moved = original.storage().data() != view.storage().data();
      if (moved) {
        grow(original, view.storage().nbytes());
        memcpy(original.storage().mutable_data(), view.storage().data(), view.storage().nbytes());
      }
      if (moved || original.sizes() != view.sizes() || original.strides() != view.strides())
        original.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides(), view.storage_offset());
    }
  }
};

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto& schema = op.schema();
  size_t count = schema.arguments().size(), first = stack->size() - count;
  check_arguments(schema, torch::jit::last(*stack, count));
  if (makes_host_wait(schema.name(), torch::jit::last(*stack, count))) host_sync(schema.name());

  HostViews views;
  for (auto value = stack->begin() + first; value != stack->end(); ++value) {
    if (value->isDevice()) *value = Device(c10::kCPU);
    *value = map_tensors(*value, [&](const Tensor& tensor) { return views.to_host(tensor); });
  }
  kernel_depth++;
  auto leave = c10::make_scope_exit([] { kernel_depth--; });
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  views.carry_back_resizes();
  for (auto value = stack->begin() + first; value != stack->end(); ++value)
    *value = map_tensors(*value, [&](const Tensor& result) { return views.to_device(result); });
}

template <auto kernel>
void register_kernel(const char* space, const char* op, c10::DispatchKey key) {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  c10::WarningUtils::WarningHandlerGuard overriding_is_intended(&silence);
  auto* library = new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);  // kept for good
  library->impl(op, torch::CppFunction::makeFromBoxedFunction<kernel>());
}

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>()); }
}  // namespace pretend
