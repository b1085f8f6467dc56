// The variables and functions that Python accesses. tests/cuda_emulator/probes.py documents the variables.
#pragma once

#include <algorithm>
#include <cstring>
#include <string>

#include "streams.h"

extern "C" {

long emulator_driver_version = 13000, emulator_launches_until_failure;
long emulator_launches, emulator_waits;
long emulator_last_device, emulator_last_stream, emulator_last_blocks, emulator_last_table_bytes;
char emulator_last_table[1 << 15];

long emulator_get_context_depth() { return contexts.size(); }

// Most of torch's ops run synchronously, so the work queued before them on the stream must run first.
Result emulator_drain_stream(Stream* handle, int device) {
  const Lock lock(global_mutex);
  return get_stream(handle, device).synchronize();
}

int emulator_is_capturing(Stream* handle, int device) {
  const Lock lock(global_mutex);
  return get_stream(handle, device).capture != nullptr;
}

void emulator_capture_torch_op(Stream* handle, Result (*replay)()) {
  const Lock lock(global_mutex);
  handle->add_node({replay, true});
}

// Queues a kernel that sets `count` elements to `value`.
void emulator_queue_fill(Stream* handle, int device, char* data, long count, const char* value, long itemsize) {
  const Lock lock(global_mutex);
  get_stream(handle, device).submit([=, element = std::string(value, itemsize)] {
    const long bytes = count * itemsize;
    std::memcpy(data, element.data(), itemsize);
    for (long filled = itemsize; filled < bytes; filled *= 2)
      std::memcpy(data + filled, data, std::min(filled, bytes - filled));
    return kSuccess;
  });
}

// Only advances the clock that events read, by the duration of `cycles` at 2 GHz.
void emulator_sleep(Stream* handle, long cycles) {
  const Lock lock(global_mutex);
  get_stream(handle).submit([=] { return slept_milliseconds += cycles / 2e6, kSuccess; });
}

}  // extern "C"
