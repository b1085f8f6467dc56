// Streams, events and graphs. Work runs as late as CUDA allows, so a missing synchronization reads stale values.
#pragma once

#include <chrono>
#include <climits>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "result.h"

constexpr int kDevices = 2;

using Work = std::function<Result()>;

struct Node {
  Work work;
  bool is_torch_op;  // It calls Python, so it cannot wait in a queue or run under the lock.
};

struct Stream;

// For each stream of a capture, a number of nodes that it has added. It is a vector clock.
using NodeCounts = std::map<const Stream*, long>;

struct Graph {
  std::vector<Node> nodes;
  unsigned long long id = 0;
  bool is_invalidated = false;
  bool is_relaxed = false;
  const Stream* origin = nullptr;
  NodeCounts node_counts = {};
};

// An entry of a stream's queue: work, or a wait until another stream has finished `awaited_count` entries.
struct Command {
  Work work;
  long priority = LONG_MAX;  // Of the commands that can run, the one with the highest priority runs first.
  Stream* awaited_stream = nullptr;
  long awaited_count = 0;
};

// For each stream, how many of its commands must finish.
using CommandCounts = std::map<Stream*, long>;

inline Result run_commands(CommandCounts required);

struct Stream {
  int device;
  bool is_blocking = true;  // Whether it synchronizes with the legacy default stream. torch's side streams do not.
  std::deque<Command> queue = {};
  long finished_count = 0;
  Graph* capture = nullptr;
  NodeCounts dependencies = {};  // The captured nodes that precede this stream's next one.
  int query_count = 0;

  long get_submitted_count() const { return finished_count + queue.size(); }

  void add_node(Node node) {
    capture->nodes.push_back(std::move(node));
    dependencies[this] = ++capture->node_counts[this];
  }

  // Work runs before earlier work of other streams unless a dependency forbids it, which exposes a missing wait.
  void submit(Work work) {
    static long submission_count;
    if (capture) return add_node({std::move(work), false});
    enqueue({std::move(work), ++submission_count});
  }

  void enqueue(Command command) {
    add_implicit_dependencies();
    queue.push_back(std::move(command));
  }

  void add_implicit_dependencies();

  Result run_until(long command_count) { return run_commands({{this, command_count}}); }
  Result drain() { return run_until(get_submitted_count()); }

  Result synchronize() {
    add_implicit_dependencies();
    return drain();
  }
};

// Adds the commands of other streams that the required ones wait for.
inline void add_awaited_commands(CommandCounts& required) {
  CommandCounts scanned;
  for (bool has_grown = true; std::exchange(has_grown, false);) {
    for (const auto& [stream, count] : required) {
      for (long& index = scanned.emplace(stream, stream->finished_count).first->second; index < count; ++index) {
        const Command& command = stream->queue[index - stream->finished_count];
        if (!command.awaited_stream || required[command.awaited_stream] >= command.awaited_count) continue;
        required[command.awaited_stream] = command.awaited_count;
        has_grown = true;
      }
    }
  }
}

// Returns the first failure.
inline Result run_commands(CommandCounts required) {
  add_awaited_commands(required);
  for (Result first_failure = kSuccess;;) {
    Stream* next = nullptr;
    for (const auto& [stream, count] : required) {
      if (stream->finished_count >= count) continue;
      const Command& head = stream->queue.front();
      const bool is_ready = !head.awaited_stream || head.awaited_stream->finished_count >= head.awaited_count;
      if (is_ready && (!next || head.priority > next->queue.front().priority)) next = stream;
    }
    if (!next) return first_failure;
    const Work work = std::move(next->queue.front().work);
    next->queue.pop_front();
    ++next->finished_count;
    if (const Result result = work ? work() : kSuccess; !first_failure) first_failure = result;
  }
}

struct Event {
  int device;
  Stream* stream = nullptr;
  long command_count = 0;
  unsigned long long capture_id = 0;  // Nonzero if it was last recorded during a capture.
  NodeCounts dependencies = {};
  std::shared_ptr<double> milliseconds = {};
  int query_count = 0;

  Result synchronize() const { return stream ? stream->run_until(command_count) : kSuccess; }
};

// Guards all state of this library. Like `streams`, it must outlive torch's destructors.
inline auto& global_mutex = *new std::recursive_mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

// The first kDevices entries are the legacy default streams.
inline auto& streams = *new std::deque<Stream>{{0}, {1}};

// The legacy default stream waits for the blocking streams of its device, and each of those waits for it.
inline void Stream::add_implicit_dependencies() {
  if (!is_blocking) return;
  const Stream* legacy = &streams[device];
  for (Stream& other : streams)
    if (&other != this && other.device == device && other.is_blocking && !other.queue.empty() &&
        (this == legacy || &other == legacy))
      queue.push_back({nullptr, LONG_MAX, &other, other.get_submitted_count()});
}

// A context is the ordinal of its device plus one. A new thread has none.
inline thread_local std::vector<long> contexts;

inline long get_current_context() { return contexts.empty() ? 0 : contexts.back(); }
inline int get_current_device() { return get_current_context() ? get_current_context() - 1 : 0; }

inline void set_context(long context) {
  if (!contexts.empty()) contexts.pop_back();
  if (context) contexts.push_back(context);
}

// Handles 0 and 1 are the legacy default stream, and 2 is the per-thread default stream.
inline Stream& get_stream(Stream* handle, int device = get_current_device()) {
  if (uintptr_t(handle) != 2) return uintptr_t(handle) > 2 ? *handle : streams[device];
  thread_local Stream* per_thread[kDevices];
  return *(per_thread[device] ? per_thread[device] : per_thread[device] = &streams.emplace_back(Stream{device}));
}

inline Result drain_device(int device) {
  CommandCounts required;
  for (Stream& stream : streams)
    if (stream.device == device && !stream.queue.empty()) required[&stream] = stream.get_submitted_count();
  return run_commands(std::move(required));
}

constexpr int kRelaxedMode = 2;
inline thread_local int capture_mode;

inline bool invalidate_captures(std::function<bool(const Stream&)> is_affected) {
  bool has_invalidated = false;
  for (Stream& stream : streams)
    if (stream.capture && is_affected(stream)) has_invalidated = stream.capture->is_invalidated = true;
  return has_invalidated;
}

// For the calls that CUDA forbids during any capture, unless the thread or the capture is in relaxed mode.
inline bool invalidate_strict_captures() {
  return capture_mode != kRelaxedMode && invalidate_captures([](auto& stream) { return !stream.capture->is_relaxed; });
}

inline double slept_milliseconds;

inline double read_device_clock() {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration<double, std::milli>(now).count() + slept_milliseconds;
}
