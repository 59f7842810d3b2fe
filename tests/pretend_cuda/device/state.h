// Which device this process uses, and how events reach Python.
#pragma once
#include <ATen/core/Tensor.h>

#include <atomic>
#include <string>

namespace pretend {
using at::Tensor;
using c10::Device;
using c10::DeviceIndex;

constexpr DeviceIndex MAX_DEVICES = 8;

// A rank has one device. Using any other is an error here, though it would only be slow on a real machine.
std::atomic<DeviceIndex> current_index{0};
Device current_device() { return {c10::kCUDA, current_index}; }

using Listener = void (*)(const char* kind, const char* what, const char* dtype, int64_t bytes);
Listener listener = nullptr;

void report(const char* kind, const std::string& what, const std::string& dtype = "", int64_t bytes = 0) {
  if (listener) listener(kind, what.c_str(), dtype.c_str(), bytes);
}
}  // namespace pretend
