// Runs passes on the CPU's threads.
#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "bits.h"
#include "host/cpu_scalars.h"
#include "host/prefetch.h"

namespace mta {

// libgomp's threads do not survive fork, and waiting for them would hang.
inline bool is_forked_child = false;

// Flushes subnormal results to zero during its lifetime. Some processors are a hundred times slower on subnormals, and
// the moments of a weight without gradients decay into that range.
class FlushSubnormals {
#if defined(__x86_64__)
  const unsigned saved = _mm_getcsr();

 public:
  explicit FlushSubnormals(bool enabled) {
    if (enabled) _mm_setcsr(saved | _MM_FLUSH_ZERO_ON);
  }
  ~FlushSubnormals() { _mm_setcsr(saved); }
#elif defined(__aarch64__)
  static constexpr u64 kFlushToZero = 1 << 24;  // It flushes inputs too, as a GPU does.
  u64 saved;

  static void set_control(u64 value) { asm volatile("msr fpcr, %0" : : "r"(value) : "memory"); }

 public:
  explicit FlushSubnormals(bool enabled) {
    asm volatile("mrs %0, fpcr" : "=r"(saved));
    if (enabled) set_control(saved | kFlushToZero);
  }
  ~FlushSubnormals() { set_control(saved); }
#else
 public:
  explicit FlushSubnormals(bool) {}
#endif
};

// One pass. It splits tensors into chunks of a fixed size and combines their results in a fixed order, so that no
// result depends on the thread count.
class CpuPass {
  static constexpr i64 kChunkSize = 1 << 15;
  // An OpenMP task has at least kMinTaskSize elements, and larger tasks make prefetching more effective. The setup of a
  // tensor counts as kTensorCost elements.
  static constexpr i64 kMinTaskSize = 1 << 15, kTensorCost = 256;

  struct Chunk {
    const TensorDescriptor* descriptor;
    const Body* body;
    i64 begin, end;
  };

  const BoundSchedule& bound;
  const Pass& pass;
  const PassContext context = bound.make_context(pass);
  const size_t instruction_set;
  std::vector<Chunk> chunks;
  // By chunk. A tensor's first chunk writes to the reduction buffer instead.
  std::vector<ReductionResults> partial_sums;
  std::unique_ptr<double[]> partial_slices;
  std::vector<size_t> slice_offsets;  // By chunk.

  // Returns the range of slices that a chunk touches. A tensor's first chunk has all, because the other chunks' results
  // are added to its own.
  static std::pair<i64, i64> get_slice_range(const Chunk& chunk, int k) {
    if (chunk.begin == 0) return {0, BoundSchedule::count_elements(*chunk.descriptor, chunk.body->operands[k].axes)};
    const SliceLayout slices =
        BoundSchedule::get_slice_layout(*chunk.descriptor, chunk.body->iteration_domain, chunk.body->operands[k].axes);
    const i64 group = i64(slices.length) * slices.stride;
    return {chunk.begin / group * slices.stride, ((chunk.end - 1) / group + 1) * slices.stride};
  }

  bool is_single_chunk(size_t chunk) const {
    return chunks[chunk].begin == 0 && (chunk + 1 == chunks.size() || chunks[chunk + 1].begin == 0);
  }

  static double get_identity(Access access) { return access == Access::sum ? 0 : make_identity_results().maxima[0]; }

  // Returns the number of elements.
  i64 run_scalar_bodies_and_split_chunks() {
    ScalarEvaluator evaluator(bound, pass, context);
    i64 total = 0;
    for (const TensorDescriptor& descriptor : bound.batch->descriptors) {
      if (context.output_buffer) context.output_buffer[descriptor.header.tensor_index] = make_identity_results();
      const Body* body = bound.get_body(pass, descriptor);
      if (body && !body->is_loop) evaluator.run_scalar_body(*body, descriptor, instruction_set);
      if (!body || !body->is_loop) continue;
      if (chunks.empty()) chunks.reserve(bound.batch->descriptors.size());
      // Each chunk has partial sums for all columns, so it should span many rows.
      const i64 size = BoundSchedule::count_elements(descriptor, body->iteration_domain);
      const i64 chunk_size =
          body->reduced_mask ? kChunkSize * (1 + 64ll * descriptor.matrix_shape.columns / kChunkSize) : kChunkSize;
      i64 begin = 0;
      do chunks.push_back({&descriptor, body, begin, std::min(begin + chunk_size, size)});
      while ((begin += chunk_size) < size);
      total += size;
    }
    return total;
  }

  void allocate_partials() {
    if (context.output_buffer && chunks.size() > 0)
      partial_sums.resize(has_split_tensors() ? chunks.size() : 0, make_identity_results());
    if (std::none_of(pass.bodies.begin(), pass.bodies.end(), [](const auto& b) { return b && b->reduced_mask; }))
      return;
    size_t total = 0;
    for (const Chunk& chunk : chunks) {
      slice_offsets.push_back(total);
      for_each_bit(chunk.body->reduced_mask, [&](int k) {
        const auto [first, end] = get_slice_range(chunk, k);
        total += end - first;
      });
    }
    partial_slices.reset(new double[total]);
  }

  bool has_split_tensors() const {
    return std::any_of(chunks.begin(), chunks.end(), [](const Chunk& chunk) { return chunk.begin != 0; });
  }

  void prefetch_start(const Chunk& chunk) const {
    const DescriptorTable& table = *bound.batch->table;
    const TensorDescriptor& descriptor = *chunk.descriptor;
    if (chunk.begin != 0) return;
    if (descriptor.scalar_count) __builtin_prefetch(untag_pointer<void>(table.scalars[descriptor.first_scalar]));
    for (const OperandRef& ref : chunk.body->operands) {
      if (ref.is_workspace) continue;
      const Operand& operand = table.operands[descriptor.first_operand + ref.index];
      for (const void* tensor : {operand.data, operand.aux}) prefetch_bytes(tensor, 256);
    }
  }

  void run_loop(size_t first_chunk, size_t end) {
    const FlushSubnormals flush(bound.schedule->flushes_subnormals);
    const DispatchTable& dispatch_table = targets.get_dispatch_table(instruction_set);
    ScalarEvaluator evaluator(bound, pass, context);
    ChunkArguments arguments;
    arguments.control = &evaluator.control;
    arguments.constants = evaluator.constants;
    for (size_t i = first_chunk; i < end; ++i) {
      if (i + 2 < end) prefetch_start(chunks[i + 2]);
      const Chunk& chunk = chunks[i];
      const TensorDescriptor& descriptor = *chunk.descriptor;
      const Body& body = *chunk.body;
      const ScalarBindings bindings = evaluator.compute(body, descriptor, instruction_set);
      arguments.traits = &body.traits;
      arguments.loop = body.cpu_functions[instruction_set].loop;
      arguments.begin = chunk.begin, arguments.end = chunk.end;
      arguments.seed = descriptor.header.seed;
      arguments.unscales_gradient = descriptor.unscales_gradient && body.traits.is_update;
      for (int k = 0; k < body.traits.operand_count; ++k) {
        arguments.operands[k] = bound.get_operand(descriptor, body, k);
        arguments.formats[k] = &dispatch_table.formats[bound.get_format(descriptor, body, k)];
      }
      size_t offset = 0;
      for_each_bit(body.reduced_mask, [&](int k) {
        const auto [first, last] = get_slice_range(chunk, k);
        double* parts = partial_slices.get() + slice_offsets[i] + offset;
        std::fill_n(parts, last - first, get_identity(body.traits.access[k]));
        arguments.operands[k].data = parts - first;
        offset += last - first;
      });
      ReductionResults unused;
      ReductionResults& results = !context.output_buffer ? unused
                                  : chunk.begin == 0     ? context.output_buffer[descriptor.header.tensor_index]
                                                         : partial_sums[i];
      if (dispatch_table.run_loop(arguments, results)) bindings.set_setting(body.overflow_setting, 1);
      if (body.reduced_mask && is_single_chunk(i)) reduce_partial_slices(i);  // While the partial results are cached.
    }
  }

  void reduce_partial_sums() {
    for (size_t i = 0; i < partial_sums.size(); ++i)
      if (chunks[i].begin != 0)
        combine_results(context.output_buffer[chunks[i].descriptor->header.tensor_index], partial_sums[i]);
    ReductionResults total = make_identity_results();
    for (u32 tensor_index = 0; tensor_index < context.tensor_count; ++tensor_index)
      pass.maximum_count ? combine_results(total, context.output_buffer[tensor_index])
                         : combine_results<kSumsPerPass, 0>(total, context.output_buffer[tensor_index]);
    context.output_buffer[context.tensor_count] = total;
  }

  // Combines and stores the slice results of the tensor whose first chunk is `first`.
  void reduce_partial_slices(size_t first) {
    const TensorDescriptor& descriptor = *chunks[first].descriptor;
    const Body& body = *chunks[first].body;
    double* results = partial_slices.get() + slice_offsets[first];
    for_each_bit(body.reduced_mask, [&](int k) {
      const bool is_sum = body.traits.access[k] == Access::sum;
      for (size_t i = first + 1; i < chunks.size() && chunks[i].descriptor == &descriptor; ++i) {
        for (auto [slice, end] = get_slice_range(chunks[i], k); slice < end; ++slice) {
          const double part = partial_slices[slice_offsets[i]++];
          results[slice] = is_sum                                  ? results[slice] + part
                           : part > results[slice] || part != part ? part
                                                                   : results[slice];
        }
      }
      const i64 count = get_slice_range(chunks[first], k).second;
      std::copy_n(results, count, static_cast<float*>(bound.get_operand(descriptor, body, k).data));
      results += count;
    });
  }

  void reduce_split_tensor_slices(int thread_count) {
    std::vector<size_t> first_chunks;
    for (size_t i = 0; i < chunks.size(); ++i)
      if (chunks[i].begin == 0 && !is_single_chunk(i)) first_chunks.push_back(i);
#pragma omp parallel for schedule(dynamic) num_threads(thread_count) if (first_chunks.size() > 1)
    for (size_t i = 0; i < first_chunks.size(); ++i) reduce_partial_slices(first_chunks[i]);
  }

 public:
  CpuPass(const BoundSchedule& bound, const Pass& pass, size_t instruction_set)
      : bound(bound), pass(pass), instruction_set(instruction_set) {}

  void run(int thread_count) {
    const i64 total = run_scalar_bodies_and_split_chunks();
    allocate_partials();
    if (thread_count == 1 || total + kTensorCost * i64(chunks.size()) <= kMinTaskSize + kTensorCost) {
      run_loop(0, chunks.size());
    } else {
      const i64 task_size = std::clamp<i64>(total / (32 * thread_count), kMinTaskSize, 32 * kMinTaskSize);
      std::vector<size_t> starts;
      i64 current_size = task_size;
      for (size_t i = 0; i < chunks.size(); ++i) {
        if (current_size >= task_size) starts.push_back(i), current_size = 0;
        current_size += chunks[i].end - chunks[i].begin + kTensorCost;
      }
      const i64 task_count = starts.size();
      starts.push_back(chunks.size());
#pragma omp parallel for schedule(dynamic) num_threads(thread_count) if (task_count > 1)
      for (i64 task = 0; task < task_count; ++task) run_loop(starts[task], starts[task + 1]);
    }
    if (context.output_buffer) reduce_partial_sums();
    if (!slice_offsets.empty()) reduce_split_tensor_slices(thread_count);
  }
};

struct CpuRunner : Runner {
  const BoundSchedule& bound;
  const size_t instruction_set;
  const int thread_count;

  CpuRunner(const BoundSchedule& bound, size_t instruction_set, int thread_count)
      : bound(bound), instruction_set(instruction_set), thread_count(thread_count) {}

  void run(size_t first_pass, size_t end) override {
    const py::gil_scoped_release release;
    for (size_t i = first_pass; i < end; ++i)
      CpuPass(bound, bound.schedule->passes[i], instruction_set).run(thread_count);
  }
};

struct CpuBackend : Backend {
  py::object compile;  // Takes a body, an instruction set and its lane count. Returns two function addresses.
  py::object get_thread_count;

  std::unique_ptr<Runner> create_runner(const BoundSchedule& bound, char*) override {
    if (!bound.batch->device_id.is_cpu())
      throw py::value_error("the CPU backend got a batch on " + std::string(py::str(bound.batch->device)));
    const size_t target_index = targets.get_current_index();
    std::vector<const Body*> missing;
    for (const Pass& pass : bound.schedule->passes) {
      for (const ProgramInstance& instance : bound.batch->instances) {
        const Body* body = pass.bodies[instance.program].get();
        if (body && !body->cpu_functions[target_index].compute &&
            std::find(missing.begin(), missing.end(), body) == missing.end())
          missing.push_back(body);
      }
    }
    for (const Body* body : missing) {
      const auto [compute, loop] = compile(body->python_body, targets.get_name(target_index),
                                           targets.get_dispatch_table(target_index).lane_count)
                                       .cast<std::pair<uintptr_t, uintptr_t>>();
      // `compile` releases the GIL, so another thread may have stored the functions, and be reading them without it.
      if (body->cpu_functions[target_index].compute) continue;
      body->cpu_functions[target_index] = {reinterpret_cast<decltype(Body::Functions::compute)>(compute),
                                           reinterpret_cast<LoopFunction>(loop)};
    }
    return std::make_unique<CpuRunner>(bound, target_index, is_forked_child ? 1 : get_thread_count().cast<int>());
  }
};

}  // namespace mta
