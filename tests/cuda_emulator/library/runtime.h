// The part of the runtime API that torch calls. Any other call reaches the real libcudart, which reports an error.
#pragma once

#include <algorithm>

#include "driver.h"

constexpr size_t kDeviceBytes = 16ull << 30;

// A query reports pending work as not ready. After this many polls, the work runs.
constexpr int kQueriesUntilReady = 100;
constexpr unsigned kNonBlockingStream = 1, kExternalEvent = 1;

inline thread_local Result last_error;

inline Result record_error(Result result) { return result ? last_error = result : result; }

// The prefix of cudaDeviceProp that CUDA 12 and 13 have in common.
struct Properties {
  char name[288];
  size_t total_memory, shared_memory;
  int registers, warp_size;
  size_t pitch;
  int threads_per_block, unused[9], major, minor;
  size_t alignments[2];
};

extern "C" {

// Errors and devices.

Result cudaGetLastError() { return std::exchange(last_error, kSuccess); }
Result cudaPeekAtLastError() { return last_error; }
Result cudaDriverGetVersion(int* version) { return cuDriverGetVersion(version); }
Result cudaGetDeviceCount(int* count) { return cuDeviceGetCount(count); }
Result cudaGetDevice(int* device) { return *device = get_current_device(), kSuccess; }
Result cudaDeviceCanAccessPeer(int* can_access, int, int) { return *can_access = 0, kSuccess; }
Result cudaDeviceGetAttribute(int* value, int, int) { return *value = 0, kSuccess; }

Result cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return record_error(kInvalidDevice);
  return cuCtxSetCurrent(1 + device);
}

Result cudaGetDeviceProperties_v2(Properties* properties, int) {
  *properties = {"Emulator", kDeviceBytes, 48 << 10, 1 << 16, fibers::kWarpSize, 0, 1024, {}, 9, 0, {}};
  return kSuccess;
}

// In CUDA 13 the struct continues with multiProcessorCount, and later l2CacheSize and maxThreadsPerMultiProcessor.
Result cudaGetDeviceProperties(Properties* properties, int device) {
  int* extra_fields = reinterpret_cast<int*>(properties + 1);
  extra_fields[0] = 1, extra_fields[53] = 1 << 20, extra_fields[55] = 2048;
  return cudaGetDeviceProperties_v2(properties, device);
}

// torch looks up many functions at once, and requires a non-null address for each.
Result cudaGetDriverEntryPointByVersion(const char* name, void** address, unsigned, unsigned long long, int* status) {
  if (cuGetProcAddress(name, address, 0, 0)) *address = reinterpret_cast<void*>(+[] { return kNotSupported; });
  if (status) *status = 0;
  return kSuccess;
}

Result cudaGetDriverEntryPoint(const char* name, void** address, unsigned long long flags, int* status) {
  return cudaGetDriverEntryPointByVersion(name, address, 0, flags, status);
}

// torch's CUDA kernels cannot run here. One that operators.py does not replace must return an error.
Result cudaLaunchKernel() { return record_error(kNotSupported); }
Result cudaLaunchKernelExC() { return record_error(kNotSupported); }
Result __cudaLaunchKernel() { return record_error(kNotSupported); }

// Synchronization.

Result cudaDeviceSynchronize() {
  const Lock lock(global_mutex);
  ++emulator_waits;
  if (invalidate_captures([](auto& stream) { return stream.device == get_current_device(); }))
    return record_error(kNotDuringCapture);
  return record_error(drain_device(get_current_device()));
}

Result cudaStreamSynchronize(Stream* handle) {
  const Lock lock(global_mutex);
  ++emulator_waits;
  Stream& stream = get_stream(handle);
  if (invalidate_captures([&](auto& other) { return &other == &stream; }) || invalidate_strict_captures())
    return record_error(kNotDuringCapture);
  return record_error(stream.synchronize());
}

Result cudaEventSynchronize(Event* event) {
  const Lock lock(global_mutex);
  ++emulator_waits;
  return record_error(event->capture_id              ? kCapturedEvent
                      : invalidate_strict_captures() ? kNotDuringCapture
                                                     : event->synchronize());
}

// Memory.

Result cudaMalloc(void** address, size_t bytes) {
  const Lock lock(global_mutex);
  return record_error(invalidate_strict_captures() ? kNotDuringCapture
                                                   : memory::allocate(address, bytes, get_current_device()));
}

Result cudaHostAlloc(void** address, size_t bytes, unsigned) {
  const Lock lock(global_mutex);
  return record_error(invalidate_strict_captures() ? kNotDuringCapture
                                                   : memory::allocate(address, bytes, memory::kPinned));
}

Result cudaFree(void* address) {
  const Lock lock(global_mutex);
  if (invalidate_strict_captures()) return record_error(kNotDuringCapture);
  // It waits only for the devices that can access the memory, and so for none if `address` is null.
  if (const memory::Allocation* allocation = memory::find_allocation(uintptr_t(address)))
    for (int device = 0; device < kDevices; ++device)
      if (allocation->device == device || allocation->device == memory::kPinned) record_error(drain_device(device));
  return record_error(memory::deallocate(address));
}

Result cudaFreeHost(void* address) { return cudaFree(address); }

Result cudaMemGetInfo(size_t* free, size_t* total) {
  const Lock lock(global_mutex);
  *free = *total = kDeviceBytes;
  for (const auto& [address, allocation] : memory::allocations)
    if (allocation.device == get_current_device()) *free -= std::min(*free, allocation.bytes);
  return kSuccess;
}

struct PointerAttributes {
  enum { kPageable, kHost, kDevice } type;
  int device;
  const void *on_device, *on_host;
};

Result cudaPointerGetAttributes(PointerAttributes* attributes, const void* address) {
  const Lock lock(global_mutex);
  const memory::Allocation* allocation = memory::find_allocation(uintptr_t(address));
  if (!allocation) {
    *attributes = {PointerAttributes::kPageable, -2, nullptr, address};
  } else if (allocation->device == memory::kPinned) {
    *attributes = {PointerAttributes::kHost, 0, address, address};
  } else {
    *attributes = {PointerAttributes::kDevice, allocation->device, address, nullptr};
  }
  return kSuccess;
}

// The next four follow "API synchronization behavior" in NVIDIA's manual. "Async" does not say whether the host waits.

Result cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, Stream* handle) {
  using memory::Kind;
  const Lock lock(global_mutex);
  Stream& stream = get_stream(handle);
  const Kind target = memory::get_kind(to), source = memory::get_kind(from);
  if (source == Kind::kPageable && target == Kind::kDevice) {
    // The host copies the source to a staging buffer, and does not wait for the transfer from there.
    stream.submit([to, staged = std::string(static_cast<const char*>(from), bytes)] {
      return std::memcpy(to, staged.data(), staged.size()), kSuccess;
    });
    return kSuccess;
  }
  stream.submit([=] { return std::memmove(to, from, bytes), kSuccess; });
  const bool is_synchronous = target == Kind::kPageable || (target == Kind::kPinned && source != Kind::kDevice);
  return is_synchronous && !stream.capture ? record_error(stream.drain()) : kSuccess;
}

Result cudaMemcpy(void* to, const void* from, size_t bytes, int kind) {
  using memory::Kind;
  const Lock lock(global_mutex);
  const Kind target = memory::get_kind(to), source = memory::get_kind(from);
  const bool is_staged = source == Kind::kPageable && target == Kind::kDevice;
  if (const Result result = is_staged ? cudaStreamSynchronize(nullptr) : kSuccess) return result;
  if (const Result result = cudaMemcpyAsync(to, from, bytes, kind, nullptr)) return result;
  return target == Kind::kDevice && source != Kind::kPinned ? kSuccess : cudaStreamSynchronize(nullptr);
}

Result cudaMemsetAsync(void* to, int value, size_t bytes, Stream* handle) {
  const Lock lock(global_mutex);
  get_stream(handle).submit([=] { return std::memset(to, value, bytes), kSuccess; });
  return kSuccess;
}

Result cudaMemset(void* to, int value, size_t bytes) {
  const Lock lock(global_mutex);
  cudaMemsetAsync(to, value, bytes, nullptr);
  return memory::get_kind(to) == memory::Kind::kPinned ? cudaStreamSynchronize(nullptr) : kSuccess;
}

// Streams and events.

Result cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, *greatest = -3, kSuccess; }
Result cudaStreamGetPriority(Stream*, int* priority) { return *priority = 0, kSuccess; }

Result cudaStreamCreateWithPriority(Stream** handle, unsigned flags, int) {
  const Lock lock(global_mutex);
  *handle = &streams.emplace_back(Stream{get_current_device(), !(flags & kNonBlockingStream)});
  return kSuccess;
}

Result cudaStreamCreateWithFlags(Stream** handle, unsigned flags) {
  return cudaStreamCreateWithPriority(handle, flags, 0);
}

Result cudaStreamCreate(Stream** handle) { return cudaStreamCreateWithFlags(handle, 0); }

Result cudaStreamQuery(Stream* handle) {
  const Lock lock(global_mutex);
  Stream& stream = get_stream(handle);
  if (invalidate_captures([&](auto& other) { return &other == &stream; }) || invalidate_strict_captures())
    return record_error(kNotDuringCapture);
  stream.add_implicit_dependencies();
  if (!stream.queue.empty() && ++stream.query_count < kQueriesUntilReady) return record_error(kNotReady);
  stream.query_count = 0;
  return record_error(stream.drain());
}

Result cudaEventCreate(Event** event) { return *event = new Event{get_current_device()}, kSuccess; }
Result cudaEventCreateWithFlags(Event** event, unsigned) { return cudaEventCreate(event); }
Result cudaEventDestroy(Event* event) { return delete event, kSuccess; }

Result cudaEventRecord(Event* event, Stream* handle) {
  const Lock lock(global_mutex);
  Stream& stream = get_stream(handle);
  if (event->device != stream.device) return record_error(kInvalidHandle);
  if (stream.capture) return *event = {stream.device, &stream, 0, stream.capture->id, stream.dependencies}, kSuccess;
  const auto milliseconds = std::make_shared<double>();
  stream.enqueue({[=] { return *milliseconds = read_device_clock(), kSuccess; }});
  *event = {stream.device, &stream, stream.get_submitted_count(), 0, {}, milliseconds};
  if (stream.queue.size() == 1) stream.drain();  // An idle stream completes the event immediately.
  return kSuccess;
}

Result cudaEventRecordWithFlags(Event* event, Stream* handle, unsigned) { return cudaEventRecord(event, handle); }

Result cudaEventQuery(Event* event) {
  const Lock lock(global_mutex);
  if (event->capture_id) return record_error(kCapturedEvent);
  if (invalidate_strict_captures()) return record_error(kNotDuringCapture);
  const bool is_pending = event->stream && event->stream->finished_count < event->command_count;
  return record_error(is_pending && ++event->query_count < kQueriesUntilReady ? kNotReady : event->synchronize());
}

Result cudaEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  const Lock lock(global_mutex);
  for (const Event* event : {start, end}) {
    if (!event->stream || event->capture_id) return record_error(kInvalidHandle);
    if (event->stream->finished_count < event->command_count) return record_error(kNotReady);
  }
  return *milliseconds = *end->milliseconds - *start->milliseconds, kSuccess;
}

Result cudaStreamWaitEvent(Stream* handle, Event* event, unsigned flags) {
  const Lock lock(global_mutex);
  Stream& stream = get_stream(handle);
  if (!event->stream) return kSuccess;
  if (!event->capture_id) {
    if (stream.capture && !(flags & kExternalEvent))
      return stream.capture->is_invalidated = true, record_error(kCaptureIsolation);
    return stream.enqueue({nullptr, LONG_MAX, event->stream, event->command_count}), kSuccess;
  }
  Graph* capture = event->stream->capture;
  if (!capture || capture->id != event->capture_id) return record_error(kInvalidValue);  // That capture has ended.
  if (stream.capture && stream.capture != capture)
    return stream.capture->is_invalidated = true, record_error(kCaptureMerge);
  if (&stream == &streams[stream.device]) return capture->is_invalidated = true, record_error(kNotDuringCapture);
  stream.capture = capture;
  for (const auto& [source, count] : event->dependencies)
    stream.dependencies[source] = std::max(stream.dependencies[source], count);
  return kSuccess;
}

// Graphs.

Result cudaThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), kSuccess; }

Result cudaStreamBeginCapture(Stream* handle, int mode) {
  static unsigned long long count;
  const Lock lock(global_mutex);
  if (uintptr_t(handle) <= 2) return record_error(kNotDuringCapture);
  if (handle->capture) return record_error(kIllegalState);
  handle->capture = new Graph{{}, ++count, false, mode == kRelaxedMode, handle};
  return kSuccess;
}

Result cudaStreamEndCapture(Stream* handle, Graph** graph) {
  const Lock lock(global_mutex);
  if (!(*graph = get_stream(handle).capture)) return record_error(kIllegalState);
  if ((*graph)->origin != handle) return *graph = nullptr, record_error(kCaptureUnmatched);
  const bool is_joined = handle->dependencies == (*graph)->node_counts;
  const Result result = (*graph)->is_invalidated ? kCaptureInvalidated : is_joined ? kSuccess : kCaptureUnjoined;
  for (Stream& stream : streams)
    if (stream.capture == *graph) stream.capture = nullptr, stream.dependencies.clear();
  if (result) delete std::exchange(*graph, nullptr);
  return record_error(result);
}

// The remaining arguments differ between CUDA 12 and 13. They are optional outputs, and are not written.
Result cudaStreamGetCaptureInfo(Stream* handle, int* status, unsigned long long* id, Graph** graph) {
  const Lock lock(global_mutex);
  Graph* capture = get_stream(handle).capture;
  *status = !capture ? 0 : capture->is_invalidated ? 2 : 1;
  if (capture && id) *id = capture->id;
  if (capture && graph) *graph = capture;
  return kSuccess;
}

Result cudaStreamGetCaptureInfo_v2(Stream* handle, int* status, unsigned long long* id, Graph** graph) {
  return cudaStreamGetCaptureInfo(handle, status, id, graph);
}

Result cudaStreamIsCapturing(Stream* handle, int* status) {
  return cudaStreamGetCaptureInfo(handle, status, nullptr, nullptr);
}

Result cudaGraphGetNodes(Graph* graph, void**, size_t* count) { return *count = graph->nodes.size(), kSuccess; }
Result cudaGraphDestroy(Graph* graph) { return delete graph, kSuccess; }
Result cudaGraphExecDestroy(Graph* graph) { return delete graph, kSuccess; }

Result cudaGraphInstantiateWithFlags(Graph** copy, Graph* graph, unsigned long long) {
  return *copy = new Graph(*graph), kSuccess;
}

Result cudaGraphLaunch(Graph* graph, Stream* handle) {
  for (const Node& node : graph->nodes) {
    if (!node.is_torch_op) {
      const Lock lock(global_mutex);
      get_stream(handle).submit(node.work);
    } else if (emulator_drain_stream(handle, get_current_device()) || node.work()) {
      return record_error(kLaunchFailed);
    }
  }
  return kSuccess;
}

}  // extern "C"
