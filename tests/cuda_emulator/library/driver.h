// The part of the driver API that our backend and torch call. A module is a shared library built by the host compiler.
#pragma once

#include <dlfcn.h>

#include "fibers.h"
#include "memory.h"
#include "probes.h"

struct Function {
  fibers::Kernel entry;
  unsigned parameter_bytes;
  long context;
};

extern "C" {

Result cuInit(unsigned) { return kSuccess; }
Result cuDriverGetVersion(int* version) { return *version = emulator_driver_version, kSuccess; }
Result cuDeviceGetCount(int* count) { return *count = kDevices, kSuccess; }

Result cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return ordinal < 0 || ordinal >= kDevices ? kInvalidDevice : kSuccess;
}

Result cuDevicePrimaryCtxRetain(long* context, int device) { return *context = 1 + device, kSuccess; }
Result cuDevicePrimaryCtxGetState(int, unsigned* flags, int* is_active) { return *flags = 0, *is_active = 1, kSuccess; }
Result cuCtxGetCurrent(long* context) { return *context = get_current_context(), kSuccess; }
Result cuCtxSetCurrent(long context) { return set_context(context), kSuccess; }
Result cuCtxPushCurrent(long context) { return context ? (contexts.push_back(context), kSuccess) : kInvalidContext; }

Result cuCtxPopCurrent(long* context) {
  if (contexts.empty()) return kInvalidContext;
  if (context) *context = contexts.back();
  contexts.pop_back();
  return kSuccess;
}

Result cuGetErrorName(int result, const char** name) {
  static const std::map<int, const char*> names = {{kSuccess, "CUDA_SUCCESS"},
                                                   {kInvalidValue, "CUDA_ERROR_INVALID_VALUE"},
                                                   {kInvalidDevice, "CUDA_ERROR_INVALID_DEVICE"},
                                                   {kInvalidImage, "CUDA_ERROR_INVALID_IMAGE"},
                                                   {kInvalidContext, "CUDA_ERROR_INVALID_CONTEXT"},
                                                   {kInvalidHandle, "CUDA_ERROR_INVALID_HANDLE"},
                                                   {kNotFound, "CUDA_ERROR_NOT_FOUND"},
                                                   {kIllegalAddress, "CUDA_ERROR_ILLEGAL_ADDRESS"},
                                                   {kLaunchOutOfResources, "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"},
                                                   {kLaunchFailed, "CUDA_ERROR_LAUNCH_FAILED"},
                                                   {kCaptureInvalidated, "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED"}};
  *name = names.count(result) ? names.at(result) : nullptr;
  return *name ? kSuccess : kInvalidValue;
}

Result cuGetErrorString(int result, const char** text) { return cuGetErrorName(result, text); }

// `image` is the path of a shared library.
Result cuModuleLoadData(void** module, const char* image) {
  if (contexts.empty()) return kInvalidContext;
  return (*module = dlopen(image, RTLD_NOW | RTLD_LOCAL)) ? kSuccess : kInvalidImage;
}

Result cuModuleGetFunction(Function** function, void* module, const char* name) {
  if (contexts.empty()) return kInvalidContext;
  if (!dlsym(module, name)) return kNotFound;
  *function = new Function{reinterpret_cast<fibers::Kernel>(dlsym(module, "emulator_entry")),
                           *static_cast<unsigned*>(dlsym(module, "emulator_parameter_bytes")), get_current_context()};
  return kSuccess;
}

Result cuLaunchKernel(const Function* function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                      unsigned block_y, unsigned block_z, unsigned, Stream* handle, void** arguments, void** extra) {
  const Lock lock(global_mutex);
  if (contexts.empty()) return kInvalidContext;
  Stream& stream = get_stream(handle);
  if (function->context != get_current_context() || stream.device != get_current_device()) return kInvalidHandle;
  if (blocks == 0 || blocks >= 1u << 31 || threads != fibers::kThreads || grid_y * grid_z * block_y * block_z != 1 ||
      extra || function->parameter_bytes > (emulator_driver_version >= 12010 ? 32764u : 4096u))
    return kInvalidValue;
  if (stream.capture && stream.capture->is_invalidated) return kCaptureInvalidated;
  if (emulator_launches_until_failure && --emulator_launches_until_failure == 0) return kLaunchOutOfResources;

  std::vector<uintptr_t> words((function->parameter_bytes + 7) / 8);
  std::memcpy(words.data(), arguments[0], function->parameter_bytes);
  // A GPU would report this asynchronously, as a sticky error.
  for (const uintptr_t word : words)
    if (memory::is_inaccessible_pointer(word, stream.device)) return kIllegalAddress;

  ++emulator_launches;
  emulator_last_stream = long(handle);
  emulator_last_device = stream.device;
  emulator_last_blocks = blocks;
  emulator_last_table_bytes = function->parameter_bytes;
  std::memcpy(emulator_last_table, words.data(), function->parameter_bytes);
  stream.submit([entry = function->entry, words = std::move(words), blocks] {
    return fibers::run_grid(entry, words.data(), blocks) ? kSuccess : kLaunchFailed;
  });
  return kSuccess;
}

// NVRTC and the real runtime ask any loaded driver for its private tables.
Result cuGetExportTable(const void**, const void*) { return kNotFound; }

Result cuGetProcAddress(const char* name, void** address, int version, unsigned long long) {
  static void* const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (version >= 12000 && std::strcmp(name, "cuGetProcAddress") == 0) name = "cuGetProcAddress_v2";
  return (*address = dlsym(self, name)) ? kSuccess : kNotFound;
}

Result cuGetProcAddress_v2(const char* name, void** address, int version, unsigned long long flags, int* status) {
  const Result result = cuGetProcAddress(name, address, version, flags);
  if (status) *status = result != kSuccess;
  return result;
}

}  // extern "C"
