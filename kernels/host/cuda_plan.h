// Packs passes into the launch tables of as few CUDA launches as possible.
#pragma once

#include <cstring>

#include "host/cuda_patches.h"

namespace mta {

// The launch configuration for one GPU.
struct CudaConfig {
  size_t table_bytes;  // The CUDA driver's limit on the size of kernel parameters.
  u32 chunk_size;      // Elements per block.

  // A norm moves few bytes per element, so it needs more elements to amortize the cost of a block.
  u32 get_chunk_size(const Body& body) const {
    const auto& access = body.traits.access;
    return std::count(access, access + body.traits.operand_count, Access::direct) == 1 ? 4 * chunk_size : chunk_size;
  }

  // An empty tensor has one chunk too, so that every tensor gets a result.
  u32 count_chunks(const TensorDescriptor& descriptor, const Body& body) const {
    const i64 size = BoundSchedule::count_elements(descriptor, body.iteration_domain), step = get_chunk_size(body);
    return u32(size <= step ? 1 : (size + step - 1) / step);
  }
};

// Everything that determines a kernel's machine code. It has no padding, so its bytes can be compared.
struct KernelKey {
  enum Function : u8 {
    kLoop,
    kReduceSlices,
    kReducePatches,
    kSumPartials,
    kMaximizePartials,
    kScalarBodies,
    kReducePartials
  };

  const Body* body;  // Null for a kernel that runs no generated code.
  u8 formats[kMaxOperands];
  Function function;
  u8 target, sum_count, maximum_count;
  bool unscales_gradient, flushes_subnormals;
  u16 table_words;

  bool operator==(const KernelKey& other) const { return std::memcmp(this, &other, sizeof other) == 0; }
  bool operator<(const KernelKey& other) const { return std::memcmp(this, &other, sizeof other) < 0; }

  // Returns the source line that instantiates the kernel. It contains no user-supplied text.
  std::string format_instantiation() const {
    std::string text = format_call();
    for (int k = 0; body && k < body->traits.operand_count; ++k)
      text += body->traits.access[k] == Access::direct ? std::string(", format_") + get_format_info(formats[k]).name
                                                       : ", Factored";
    return "MTA_KERNEL(" + std::to_string(table_words * sizeof(u64)) + ", " + text + ">)";
  }

 private:
  // The template and its arguments before the formats of the body's operands.
  std::string format_call() const {
    switch (function) {
      case kLoop:
        return "run_loop<Body";
      case kReduceSlices:
        return "reduce_slices<Body, " + std::to_string(target);
      case kReducePatches:
        return "reduce_patches<Body";
      case kSumPartials:
        return "reduce_slices<PartialsBody<false>, 1, format_fp32, Factored";
      case kMaximizePartials:
        return "reduce_slices<PartialsBody<true>, 1, format_fp32, Factored";
      case kScalarBodies:
        return "run_scalar_bodies<Body";
      default:
        return "reduce_partials<" + std::to_string(sum_count) + ", " + std::to_string(maximum_count) +
               (body ? ", Body" : ", EmptyScalarBody");
    }
  }
};
static_assert(std::has_unique_object_representations_v<KernelKey>);

struct PlannedKernel {
  KernelKey key;
  size_t pass;
  u32 blocks;
  std::unique_ptr<u64[]> table;
};

class CudaPlan {
  static constexpr size_t kSmallTableWords = 4096 / sizeof(u64);  // Launching costs time per byte of parameters.
  static constexpr size_t kContextWords = sizeof(PassContext) / sizeof(u64),
                          kHeaderWords = sizeof(DescriptorHeader) / sizeof(u64);
  static constexpr size_t kOperandWords = sizeof(Operand) / sizeof(u64);

  using Descriptors = std::vector<const TensorDescriptor*>;

  const BoundSchedule& bound;
  const CudaConfig config;
  const size_t table_words;
  char* const workspace;
  const Pass* pass;
  PassContext context;

  // The launch table being filled. Its descriptors precede its records, so that they can be written in place.
  std::unique_ptr<u64[]> table;
  size_t used_words;
  std::vector<u64> records;
  u32 blocks;
  float* next_partials;  // The first unused float of the workspace, in a pass that reduces patches.

  void start_table() {
    table.reset(new u64[table_words]);
    used_words = kContextWords;
    records.clear();
    context.descriptor_count = blocks = 0;
  }

  void emit_kernel(KernelKey key, u32 block_count) {
    context.records_offset = u32(used_words - kContextWords);
    std::memcpy(table.get(), &context, sizeof context);
    key.table_words = u16(used_words + records.size() <= kSmallTableWords ? kSmallTableWords : table_words);
    std::fill(std::copy(records.begin(), records.end(), table.get() + used_words), table.get() + key.table_words, 0);
    kernels.push_back({key, size_t(pass - bound.schedule->passes.data()), block_count, std::move(table)});
    context.first_partial += blocks;
  }

  void finish_table(const KernelKey& key) {
    emit_kernel(key, key.function == KernelKey::kScalarBodies
                         ? (context.descriptor_count + kCudaThreads - 1) / kCudaThreads
                         : blocks);
  }

  // Reserves `tail_words` after the header, for its operands and scalars. A full table is emitted first.
  DescriptorHeader& append_descriptor(const KernelKey& key, const DescriptorHeader& source, size_t tail_words,
                                      const u64* record, size_t record_words) {
    // Groups often agree in every setting that this pass reads.
    const bool has_record =
        context.descriptor_count && std::equal(record, record + record_words, records.end() - record_words);
    if (used_words + records.size() + (has_record ? 0 : record_words) + kHeaderWords + tail_words > table_words) {
      finish_table(key);
      start_table();
    }
    if (!context.descriptor_count || !has_record) records.insert(records.end(), record, record + record_words);
    DescriptorHeader& header = *new (&table[used_words]) DescriptorHeader(source);
    header.first_chunk = blocks;
    header.record_offset = u32(records.size() - record_words);
    used_words += kHeaderWords + tail_words;
    ++context.descriptor_count;
    return header;
  }

  void add_slice_blocks(DescriptorHeader& header, i64 slice_count, SliceLayout slices) {
    const u32 slices_per_block = kCudaThreads / count_threads_per_slice(slices);
    header.size = slice_count;
    blocks += u32(std::max<i64>((slice_count + slices_per_block - 1) / slices_per_block, 1));
  }

  // All `descriptors` use the same kernel.
  void pack_descriptors(const KernelKey& key, const Descriptors& descriptors) {
    const Body& body = *key.body;
    const size_t tail_words = body.operands.size() * kOperandWords + body.scalars.size();
    std::vector<PartialResults> partials[2];  // Of sums and of maxima.
    context.chunk_size = config.get_chunk_size(body);
    start_table();
    for (const TensorDescriptor* descriptor : descriptors) {
      DescriptorHeader& header = append_descriptor(key, descriptor->header, tail_words,
                                                   bound.get_record(*pass, *descriptor), body.settings.size());
      Operand* operands = reinterpret_cast<Operand*>(&header + 1);
      for (int k = 0; k < body.traits.operand_count; ++k) operands[k] = bound.get_operand(*descriptor, body, k);
      u64* scalars = reinterpret_cast<u64*>(operands + body.traits.operand_count);
      for (const ScalarRef ref : body.scalars) *scalars++ = bound.get_scalar(*descriptor, ref);
      if (key.function == KernelKey::kLoop) {
        header.size = BoundSchedule::count_elements(*descriptor, body.iteration_domain);
        blocks += config.count_chunks(*descriptor, body);
      } else if (key.function == KernelKey::kReduceSlices) {
        const Axes axes = body.operands[key.target].axes;
        add_slice_blocks(header, BoundSchedule::count_elements(*descriptor, axes),
                         BoundSchedule::get_slice_layout(*descriptor, body.iteration_domain, axes));
      } else if (key.function == KernelKey::kReducePatches) {
        blocks += count_patches(*descriptor);
        for_each_bit(body.reduced_mask, [&](int k) {
          partials[body.traits.access[k] == Access::maximum].push_back(
              redirect_to_partials(*descriptor, body.operands[k].axes, operands[k], next_partials));
        });
      }
    }
    finish_table(key);
    pack_partials(KernelKey::kSumPartials, partials[0]);
    pack_partials(KernelKey::kMaximizePartials, partials[1]);
  }

  void pack_partials(KernelKey::Function function, const std::vector<PartialResults>& partials) {
    if (partials.empty()) return;
    KernelKey key = make_key(nullptr, function);
    key.flushes_subnormals = bound.schedule->flushes_subnormals;
    start_table();
    for (const PartialResults& partial : partials) {
      DescriptorHeader& header = append_descriptor(key, {}, 2 * kOperandWords, nullptr, 0);
      Operand* operands = reinterpret_cast<Operand*>(&header + 1);
      operands[0] = {partial.values, nullptr};
      operands[1] = {partial.target, __builtin_bit_cast(void*, partial.slices)};
      add_slice_blocks(header, partial.slice_count, partial.slices);
    }
    finish_table(key);
  }

  KernelKey make_key(const Body* body, KernelKey::Function function) const {
    KernelKey key = {body};
    key.function = function;
    key.flushes_subnormals = bound.schedule->flushes_subnormals && body && body->is_loop;
    return key;
  }

  void pack_bodies() {
    std::vector<std::pair<KernelKey, Descriptors>> by_kernel;
    size_t last = 0;  // Consecutive descriptors usually have the same kernel.
    for (const TensorDescriptor& descriptor : bound.batch->descriptors) {
      const Body* body = bound.get_body(*pass, descriptor);
      if (!body) continue;
      KernelKey key = make_key(body, body->is_loop ? KernelKey::kLoop : KernelKey::kScalarBodies);
      if (body->reduced_mask)
        key.function =
            can_reduce_patches(bound, descriptor, *body) ? KernelKey::kReducePatches : KernelKey::kReduceSlices;
      for (int k = 0; k < body->traits.operand_count; ++k) key.formats[k] = bound.get_format(descriptor, *body, k);
      key.unscales_gradient = descriptor.unscales_gradient && body->traits.is_update;
      if (by_kernel.empty() || !(by_kernel[last].first == key)) {
        for (last = 0; last < by_kernel.size() && !(by_kernel[last].first == key);) ++last;
        if (last == by_kernel.size()) by_kernel.emplace_back(key, Descriptors()).second.reserve(context.tensor_count);
      }
      by_kernel[last].second.push_back(&descriptor);
    }
    for (auto& group : by_kernel) {
      KernelKey& key = group.first;
      if (key.function != KernelKey::kReduceSlices) {
        pack_descriptors(key, group.second);
        continue;
      }
      for_each_bit(key.body->reduced_mask, [&](int k) {
        key.target = u8(k);
        pack_descriptors(key, group.second);
      });
    }
  }

  // Returns the scalar body of the next pass, if this pass's `reduce_partials` kernel can run it.
  const Body* find_fusable_scalar_body() const {
    const Pass* next = pass + 1;
    const std::vector<ProgramInstance>& instances = bound.batch->instances;
    if (bound.has_all_reduce || next == bound.schedule->passes.data() + bound.schedule->passes.size() ||
        next->buffer_index >= 0 || instances.size() != 1)
      return nullptr;
    const Body* body = next->bodies[instances[0].program].get();
    return body && !body->is_loop && !body->is_first_tensor_only && body->scalars.empty() ? body : nullptr;
  }

  void pack_final_reduction() {
    const Body* scalar_body = find_fusable_scalar_body();
    KernelKey key = make_key(scalar_body, KernelKey::kReducePartials);
    key.sum_count = u8(pass->sum_count), key.maximum_count = u8(pass->maximum_count);
    start_table();
    if (scalar_body) {
      const u64* record = bound.get_record(*++pass, bound.batch->descriptors[0]);
      records.assign(record, record + scalar_body->settings.size());
    }
    emit_kernel(key, context.tensor_count);
  }

 public:
  std::vector<PlannedKernel> kernels;

  // All passes reuse the workspace. A scalar body's partial results are at its tensor index, and those of loop bodies
  // follow all of these.
  static size_t get_workspace_bytes(const BoundSchedule& bound, const CudaConfig& config) {
    const size_t tensor_count = bound.batch->descriptors.size();
    size_t max_bytes = 0;
    for (const Pass& pass : bound.schedule->passes) {
      if (pass.buffer_index < 0 && bound.workspace_size == 0) continue;
      size_t bytes =
          pass.buffer_index < 0 ? 0 : sizeof(u64) + tensor_count * (sizeof(PartialRange) + sizeof(ReductionResults));
      for (const TensorDescriptor& descriptor : bound.batch->descriptors) {
        const Body* body = bound.get_body(pass, descriptor);
        if (body && body->reduced_mask) bytes += count_partial_results(descriptor, *body) * sizeof(float);
        if (pass.buffer_index >= 0 && body->is_loop)
          bytes += config.count_chunks(descriptor, *body) * sizeof(ReductionResults);
      }
      max_bytes = std::max(max_bytes, bytes);
    }
    return max_bytes;
  }

  CudaPlan(const BoundSchedule& bound, const CudaConfig& config, char* workspace)
      : bound(bound), config(config), table_words(config.table_bytes / sizeof(u64)), workspace(workspace) {
    const std::vector<Pass>& passes = bound.schedule->passes;
    for (pass = passes.data(); pass != passes.data() + passes.size(); ++pass) {
      context = bound.make_context(*pass);
      next_partials = reinterpret_cast<float*>(workspace);  // A pass that reduces patches has no reduction buffer.
      if (context.output_buffer) {
        context.finished_block_count = reinterpret_cast<u32*>(workspace);
        context.partial_ranges = reinterpret_cast<PartialRange*>(workspace + sizeof(u64));
        context.partials = pass->has_partials
                               ? reinterpret_cast<ReductionResults*>(context.partial_ranges + context.tensor_count)
                               : context.output_buffer;
        context.first_partial = context.tensor_count;
      }
      pack_bodies();
      if (pass->has_partials) pack_final_reduction();
    }
  }
};

}  // namespace mta
