// The Python module mta._C.
#include <pthread.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "host/cpu_launch.h"
#include "host/cuda_launch.h"
#include "host/launch_cache.h"
#include "host/op_launch_cache.h"
#include "host/unscaling.h"

namespace mta {
namespace {

void bind_limits_and_formats(py::module_& module) {
  module.attr("MAX_OPERANDS") = kMaxOperands;
  module.attr("MAX_BINDINGS") = kMaxBindings;
  module.attr("MAX_CONSTANTS") = kMaxConstants;
  module.attr("SUMS_PER_PASS") = kSumsPerPass;
  module.attr("MAXIMA_PER_PASS") = kMaximaPerPass;
  module.attr("WINDOW_SIZE") = kWindowSize;
  py::dict functions;  // Generated code for the CPU calls these.
  functions["whole_power"] = reinterpret_cast<uintptr_t>(whole_power);
  functions["window_rank"] = reinterpret_cast<uintptr_t>(window_rank);
  functions["window_push"] = reinterpret_cast<uintptr_t>(window_push);
  module.attr("SCALAR_FUNCTIONS") = functions;
  module.def("instruction_sets", [] { return targets.get_names(); });
  module.def("instruction_set", [] { return targets.get_name(targets.get_current_index()); });
  module.def("set_instruction_set", [](const std::string& name) { targets.select(name); });
  module.def("get_formats", [] {
    py::list formats;
    for (int i = 0; i < targets.get_dispatch_table(0).format_count; ++i) {
      const FormatInfo& info = get_format_info(i);
      formats.append(py::make_tuple(info.name, kDtypeNames[int(info.dtype)], kDtypeNames[int(info.aux_dtype)],
                                    info.elements_per_aux, info.is_packed));
    }
    return formats;
  });
}

void bind_batches(py::module_& module) {
  py::class_<TensorBatch, std::shared_ptr<TensorBatch>>(module, "TensorBatch")
      .def(py::init([](const py::handle& on_device, const py::dict& settings, const py::dict& group) {
        py::object owner;
        return TensorBatch::create_empty(make_view(on_device.ptr(), {"the first tensor", 0, 0}, owner),
                                         {0, settings.ptr(), group.ptr()});
      }))
      .def("__len__", &TensorBatch::size)
      .def("get_program_indices",
           [](const TensorBatch& batch) {
             std::vector<u32> programs;
             for (size_t index = 0; index < batch.size(); ++index)
               programs.push_back(batch.instances[batch.descriptors[index].instance].program);
             return programs;
           })
      .def("add_scratch_array",
           [](TensorBatch& batch, const py::handle& memory, const std::vector<i64>& offsets) {
             py::object owner;
             batch.add_scratch_array(make_view(memory.ptr(), {"the scratch array", 0, 0}, owner), offsets);
           })
      .def("bind_inputs",
           [](TensorBatch& batch, const py::list& inputs) {
             std::vector<TensorView> views;
             std::vector<py::object> owners(inputs.size());
             for (py::object& owner : owners)
               views.push_back(make_view(inputs[views.size()].ptr(), {"a step input", 0, 0}, owner));
             batch.bind_inputs(views);
           })
      .def("fuse_unscaling", fuse_unscaling)
      .def_readonly("device", &TensorBatch::device)
      .def_readonly("owners", &TensorBatch::owners)
      .def_readonly("written_tensors", &TensorBatch::written_tensors)
      .def_readonly("copy_backs", &TensorBatch::copy_backs);

  py::class_<OperandSource>(module, "OperandSource").def(py::init<int, int, const std::vector<std::string>&>());
  py::class_<OpLaunchCache>(module, "Signature")
      .def(py::init([](std::vector<OperandSource> operands, size_t list_count, u32 writes, const py::handle& variants) {
        return OpLaunchCache({std::move(operands), list_count, writes, ProgramVariants(variants)});
      }))
      .def("get_batches", &OpLaunchCache::get_batches)
      .def_readonly("hit_count", &OpLaunchCache::hit_count);
}

void bind_parameters(py::module_& module) {
  py::class_<Field>(module, "Field").def(py::init<const std::string&, py::object, py::object, py::object, bool>());
  py::class_<Storage>(module, "Storage").def(py::init<std::vector<Field>, bool, std::vector<py::object>>());
  py::class_<Layout, std::shared_ptr<Layout>>(module, "Layout")
      .def(py::init([](decltype(Layout::by_dtype) by_dtype, i64 min_large_size, const py::dict& factored,
                       const py::dict& scalars, bool is_factored) {
        Layout layout = {std::move(by_dtype), min_large_size, {}, {}, is_factored};
        for (const auto [key, shape] : factored)
          layout.factored.emplace_back(py::reinterpret_borrow<py::object>(key), shape);
        for (const auto [key, size] : scalars)
          layout.scalars.emplace_back(py::reinterpret_borrow<py::object>(key), size.cast<i64>());
        return layout;
      }));
  py::class_<ParamRanges>(module, "ParamRanges")
      .def(py::init<const py::list&>())
      .def("install_guards", &ParamRanges::install_guards)
      .def("check_guards", &ParamRanges::check_guards);
  module.def("has_only_plain_tensors", has_only_plain_tensors);
  module.def("build_batches_from_pairs",
             [](const ParamRanges& param_ranges, const py::sequence& groups, py::dict state, py::dict counters,
                py::object local_pair, const std::optional<std::vector<ParamSlice>>& param_slices) {
               OptimizerInputs inputs(param_ranges, groups, state, counters, local_pair, param_slices);
               inputs.calls_local_pair_for_all = true;
               const ParameterReader reader(inputs);
               return std::pair(reader.batches.all, reader.invalid_states);
             });
  module.def("is_launch_cache_enabled", [] { return torch_abi.is_launch_cache_enabled; });
  py::class_<LaunchCache>(module, "LaunchCache")
      .def(py::init<>())
      .def("get_batches",
           [](LaunchCache& cache, const ParamRanges& param_ranges, const py::sequence& groups, py::dict state,
              py::dict counters, py::object local_pair, const std::optional<std::vector<ParamSlice>>& param_slices) {
             return cache.get_batches(
                 {param_ranges, groups, std::move(state), std::move(counters), std::move(local_pair), param_slices});
           })
      .def_readonly("hit_count", &LaunchCache::hit_count);
}

void bind_backends(py::module_& module) {
  py::class_<Backend, std::shared_ptr<Backend>>(module, "Backend");
  module.def("create_cpu_backend", [](py::object allocate, py::object compile, py::object get_thread_count) {
    const auto backend = std::make_shared<CpuBackend>();
    backend->allocate = allocate, backend->compile = compile, backend->get_thread_count = get_thread_count;
    return std::shared_ptr<Backend>(backend);
  });
  module.def("create_cuda_backend", [](py::object allocate, py::object load_kernel, py::object check_status,
                                       py::object get_current_stream, uintptr_t push_context, uintptr_t pop_context,
                                       uintptr_t launch_kernel, uintptr_t context, size_t table_bytes, u32 chunk_size) {
    const auto backend = std::make_shared<CudaBackend>();
    backend->allocate = allocate, backend->load_kernel = load_kernel, backend->check_status = check_status;
    backend->get_current_stream = get_current_stream;
    backend->push_context = reinterpret_cast<decltype(backend->push_context)>(push_context);
    backend->pop_context = reinterpret_cast<decltype(backend->pop_context)>(pop_context);
    backend->launch_kernel = reinterpret_cast<decltype(backend->launch_kernel)>(launch_kernel);
    backend->context = reinterpret_cast<void*>(context);
    backend->config = {table_bytes, chunk_size};
    return std::shared_ptr<Backend>(backend);
  });
}

void bind_launches(py::module_& module) {
  py::class_<Body, std::shared_ptr<Body>>(module, "Body").def(py::init<py::object>());
  py::class_<Schedule, std::shared_ptr<Schedule>>(module, "Schedule").def(py::init<py::handle>());
  py::class_<Launch>(module, "Launch")
      .def(py::init<std::shared_ptr<TensorBatch>, std::shared_ptr<Schedule>, const py::dict&, std::shared_ptr<Backend>,
                    bool>())
      .def_readonly("memory", &Launch::memory)
      .def("get_workspace_ranges", [](const Launch& launch, const std::vector<int>& array_indices) {
        const BoundSchedule& bound = launch.bound;
        const i64 first = bound.get_reduction_buffer_bytes() / sizeof(float);
        std::vector<std::pair<i64, i64>> ranges;
        for (size_t index = 0; index < bound.batch->size(); ++index) {
          const TensorDescriptor& descriptor = bound.batch->descriptors[index];
          const int array = array_indices.at(bound.batch->instances[descriptor.instance].program);
          const i64 size = array < 0 ? 0
                                     : BoundSchedule::count_elements(
                                           descriptor, bound.get_requirements(descriptor).factored_arrays.at(array));
          const i64 start = array < 0 ? 0 : first + bound.get_workspace_offset(descriptor, array);
          ranges.emplace_back(start, start + size);
        }
        return ranges;
      });
  // No bytecode runs within one of these calls, so Ctrl-C comes before all of its passes or after them.
  module.def("run_passes", [](const std::vector<Launch*>& launches, size_t first, size_t end) {
    for (Launch* launch : launches) launch->run(first, end);
  });
  module.def("run_schedule", [](std::shared_ptr<TensorBatch> batch, std::shared_ptr<Schedule> schedule,
                                const py::dict& arguments, std::shared_ptr<Backend> backend) {
    Launch(std::move(batch), std::move(schedule), arguments, std::move(backend), false).run(0, SIZE_MAX);
  });
}

}  // namespace
}  // namespace mta

PYBIND11_MODULE(_C, module) {
  const auto torch_module = pybind11::module_::import("torch");
  mta::torch.initialize(torch_module);
  mta::torch_abi.initialize(torch_module);
  pthread_atfork(nullptr, nullptr, [] { mta::is_forked_child = true; });
  mta::bind_limits_and_formats(module);
  mta::bind_batches(module);
  mta::bind_parameters(module);
  mta::bind_backends(module);
  mta::bind_launches(module);
}
