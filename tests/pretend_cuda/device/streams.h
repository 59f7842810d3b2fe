// Streams and events. Every kernel has finished when it returns, so they only have names and report waits.
#pragma once
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "copies.h"

namespace pretend {
using c10::Stream;

thread_local c10::StreamId current_stream = 0;
std::atomic<c10::StreamId> last_stream{0};

struct Streams : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return MAX_DEVICES; }

  // A guard changes nothing, so that a tensor on another rank's device is still noticed.
  Device getDevice() const override { return current_device(); }
  Device exchangeDevice(Device) const override { return current_device(); }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}

  static Stream stream(c10::StreamId id) { return Stream(Stream::UNSAFE, current_device(), id); }
  Stream getStream(Device) const override { return stream(current_stream); }
  Stream getDefaultStream(Device) const override { return stream(0); }
  Stream getNewStream(Device, int) const override { return stream(++last_stream); }
  Stream getStreamFromGlobalPool(Device, bool) const override { return stream(++last_stream); }
  Stream exchangeStream(Stream next) const override { return stream(std::exchange(current_stream, next.id())); }

  void record(void** event, const Stream&, const DeviceIndex, const c10::EventFlag) const override {
    *event = &last_stream;  // torch takes any address as "recorded"
  }
  void destroyEvent(void*, const DeviceIndex) const noexcept override {}
  void block(void*, const Stream&) const override {}

  bool queryEvent(void*) const override { return finish_copies(), true; }
  bool queryStream(const Stream&) const override { return finish_copies(), true; }
  void synchronizeEvent(void*) const override { host_sync("event"); }
  void synchronizeStream(const Stream&) const override { host_sync("stream"); }
  void synchronizeDevice(const DeviceIndex) const override { host_sync("device"); }
};

C10_REGISTER_GUARD_IMPL(CUDA, Streams);
}  // namespace pretend
