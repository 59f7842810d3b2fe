// A "cuda" device in host memory, on torch's real CUDA dispatch key, for CPU builds of torch.
//
// One translation unit, since parsing torch's headers is most of the build. This file holds what Python calls.
#include "collectives.h"
#include "copies.h"
#include "fallback.h"
#include "hooks.h"
#include "streams.h"
#include "tensors.h"

using namespace pretend;

extern "C" {
void pretend_listen(Listener callback) { listener = callback; }

// For an operator that a CPU build gives a CUDA kernel of its own, which would bypass the fallback.
void pretend_run_on_host(const char* space, const char* op) {
  register_kernel<&run_on_host>(space, op, c10::DispatchKey::CUDA);
}
// BackendSelect comes just before the kernel of either device, so it sees each collective once.
void pretend_report_collective(const char* op) {
  register_kernel<&report_collective>("c10d", op, c10::DispatchKey::BackendSelect);
}
bool pretend_in_kernel() { return kernel_depth > 0; }

int pretend_device() { return current_index; }
void pretend_set_device(int index) { current_index = index; }
int pretend_stream() { return current_stream; }
void pretend_set_stream(int id) { current_stream = id; }

void pretend_set_capacity(int64_t bytes) { capacity = bytes; }
int64_t pretend_allocated() { return allocated; }
int64_t pretend_peak() { return peak; }
void pretend_reset_peak() { peak = allocated.load(); }

void pretend_register(const char* start, int64_t bytes) { note_pinned(start, bytes, (bytes + 4095) / 4096 * 4096); }
void pretend_unregister(const char* start) { forget_pinned(start); }
int64_t pretend_most_locked() { return std::exchange(most_locked, locked); }

// False when out of memory: an exception cannot pass through ctypes.
bool pretend_resize(c10::StorageImpl* storage, int64_t bytes) try {
  reallocate(*storage, bytes);
  return true;
} catch (const c10::OutOfMemoryError&) {
  return false;
}
}
