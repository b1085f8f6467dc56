// Enqueues passes on a GPU. Python resolves the CUDA driver's functions and loads the kernels, so nothing here links to
// CUDA.
#pragma once

#include "host/cuda_plan.h"

namespace mta {

struct CudaBackend : Backend {
  // cuCtxPushCurrent, cuCtxPopCurrent and cuLaunchKernel. Each returns a CUresult.
  int (*push_context)(void* context);
  int (*pop_context)(void** context);
  int (*launch_kernel)(void* function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                       void* stream, void** parameters, void** extra);
  void* context;
  CudaConfig config;
  py::object load_kernel;         // Takes a body, its instantiation and two flags. Returns the CUfunction.
  py::object check_status;        // Takes a CUresult, and raises it as an exception.
  py::object get_current_stream;  // Returns the CUstream.

  size_t get_workspace_bytes(const BoundSchedule& bound) const override {
    return CudaPlan::get_workspace_bytes(bound, config);
  }
  std::unique_ptr<Runner> create_runner(const BoundSchedule& bound, char* workspace) override;

  void* get_function(const KernelKey& key) {
    if (const auto found = loaded.find(key); found != loaded.end()) return found->second.function;
    const py::object body = key.body ? key.body->python_body : py::none();
    const auto handle =
        load_kernel(body, key.format_instantiation(), key.unscales_gradient, key.flushes_subnormals).cast<uintptr_t>();
    // `load_kernel` releases the GIL, so another thread may have inserted this key meanwhile.
    const LoadedKernel kernel = {reinterpret_cast<void*>(handle), key.body ? key.body->shared_from_this() : nullptr};
    return loaded.emplace(key, kernel).first->second.function;
  }

 private:
  struct LoadedKernel {
    void* function;
    std::shared_ptr<const Body> body;  // Retained, so that no other body reuses its address.
  };
  std::map<KernelKey, LoadedKernel> loaded;
};

class CudaRunner : public Runner {
  CudaBackend& backend;
  void* const stream;
  std::vector<PlannedKernel> kernels;
  std::vector<void*> functions;

  int enqueue_kernels(size_t first_pass, size_t end) {
    // A new thread has no current context, and others may have another GPU's.
    int result = backend.push_context(backend.context);
    if (result != 0) return result;
    for (size_t i = 0; result == 0 && i < kernels.size(); ++i) {
      if (kernels[i].pass < first_pass || kernels[i].pass >= end) continue;
      void* table = kernels[i].table.get();
      result =
          backend.launch_kernel(functions[i], kernels[i].blocks, 1, 1, kCudaThreads, 1, 1, 0, stream, &table, nullptr);
    }
    void* popped;
    backend.pop_context(&popped);
    return result;
  }

 public:
  CudaRunner(CudaBackend& backend, const BoundSchedule& bound, char* workspace)
      : backend(backend),
        stream(reinterpret_cast<void*>(backend.get_current_stream().cast<uintptr_t>())),
        kernels(CudaPlan(bound, backend.config, workspace).kernels) {
    for (const PlannedKernel& kernel : kernels) functions.push_back(backend.get_function(kernel.key));
  }

  // Raises at the first failure, so that no pass runs after one that it depends on has failed.
  void run(size_t first_pass, size_t end) override {
    int result;
    {
      const py::gil_scoped_release release;  // A launch blocks while the stream's queue is full.
      result = enqueue_kernels(first_pass, end);
    }
    if (result != 0) backend.check_status(result);
  }
};

inline std::unique_ptr<Runner> CudaBackend::create_runner(const BoundSchedule& bound, char* workspace) {
  if (bound.batch->device_id.is_cpu()) throw py::value_error("the CUDA backend got a batch on the CPU");
  return std::make_unique<CudaRunner>(*this, bound, workspace);
}

}  // namespace mta
