// Records the vector stores of kernels, so that a test can see how a GPU would coalesce them.
#pragma once

#include "fibers.h"

extern "C" {

// Python sets it while it records.
void (*emulator_store_callback)(unsigned thread, const void* address, int bytes);

void emulator_log_store(const void* address, int bytes) {
  if (emulator_store_callback) emulator_store_callback(threadIdx.x, address, bytes);
}

}  // extern "C"
