// The C++ copy of a schedule. mta/scheduling/ creates the Python objects and documents each member.
#pragma once

#include <pybind11/stl.h>

#include <memory>
#include <optional>

#include "host/targets.h"
#include "host/torch_api.h"

namespace mta {

// Python rejects a program that exceeds these limits.
constexpr size_t kMaxBindings = 128, kMaxConstants = 256;

template <class T>
T get_attribute(const py::handle& object, const char* name) {
  return object.attr(name).cast<T>();
}

template <class T>
std::vector<T> get_attribute_list(const py::handle& object, const char* name) {
  std::vector<T> items;
  for (const py::handle item : object.attr(name)) items.emplace_back(item);
  return items;
}

template <class Enum>
Enum parse_enum(const py::handle& name, std::initializer_list<const char*> names) {
  const auto found = std::find(names.begin(), names.end(), name.cast<std::string>());
  if (found == names.end()) throw py::value_error("unknown enumerator " + std::string(py::repr(name)));
  return Enum(found - names.begin());
}

// Which of a tensor's last two dimensions an array has. With both, it has a value for every element.
// With neither, it has one per matrix, or if `is_per_slice` one per index of the tensor's first dimension.
struct Axes {
  bool rows, columns, is_per_slice;

  explicit Axes(const py::handle& shape)
      : rows(get_attribute<bool>(shape, "has_rows")),
        columns(get_attribute<bool>(shape, "has_columns")),
        is_per_slice(get_attribute<bool>(shape, "is_per_slice")) {}
};

struct OperandRef {
  bool is_workspace;
  u32 index;
  Axes axes;

  explicit OperandRef(const py::handle& object)
      : is_workspace(get_attribute<bool>(object, "is_workspace")),
        index(get_attribute<u32>(object, "index")),
        axes(object.attr("granularity")) {}

  // The workspace has no elementwise array, so such an operand is a scratch array.
  bool is_scratch() const { return is_workspace && axes.rows && axes.columns; }
};

struct SettingRef {
  py::str name;
  bool is_argument, is_per_tensor, is_written;
  std::optional<double> fallback;

  explicit SettingRef(const py::handle& object)
      : name(py::reinterpret_steal<py::str>(intern_string(get_attribute<std::string>(object, "name").c_str()))),
        is_argument(get_attribute<bool>(object, "is_argument")),
        is_per_tensor(get_attribute<bool>(object, "is_per_tensor")),
        is_written(get_attribute<bool>(object, "is_written")),
        fallback(get_attribute<std::optional<double>>(object, "fallback")) {}
};

struct ScalarRef {
  enum Kind { kState, kAbsmax, kRows, kColumns, kSize } kind;
  u32 index;

  explicit ScalarRef(const py::handle& object)
      : kind(parse_enum<Kind>(object.attr("kind"), {"state", "absmax", "rows", "columns", "size"})),
        index(get_attribute<u32>(object, "index")) {}
};

// Identifies a method of ScalarBindings (scalars.h), and its argument.
struct ScalarBinding {
  enum Kind { kSetting, kScalar, kAddress, kSum, kTotal, kIsFirst } kind;
  int index;

  explicit ScalarBinding(const py::handle& object)
      : kind(parse_enum<Kind>(object.attr("kind"), {"setting", "scalar", "address", "sum", "total", "is_first"})),
        index(get_attribute<int>(object, "index")) {}
};

// One program's code for one pass: a loop body over elements, or a scalar body that runs once per tensor.
struct Body : std::enable_shared_from_this<Body> {
  const py::object python_body;
  const bool is_loop = get_attribute<bool>(python_body, "is_loop");
  const bool is_first_tensor_only = get_attribute<bool>(python_body, "is_first_tensor_only");
  const Axes iteration_domain{python_body.attr("iteration_domain")};
  const std::vector<OperandRef> operands = get_attribute_list<OperandRef>(python_body, "operands");
  const std::vector<SettingRef> settings = get_attribute_list<SettingRef>(python_body, "scalar_inputs");
  const std::vector<ScalarRef> scalars = get_attribute_list<ScalarRef>(python_body, "tensor_scalars");
  const std::vector<ScalarBinding> inputs = get_attribute_list<ScalarBinding>(python_body, "input_bindings"),
                                   outputs = get_attribute_list<ScalarBinding>(python_body, "output_bindings");
  const size_t shared_input_count = get_attribute<size_t>(python_body, "global_input_count");
  const int overflow_setting = get_attribute<int>(python_body, "overflow_input_index");
  LoopTraits traits = {};
  u32 reduced_mask = 0;  // One bit for each operand that is reduced along rows or columns.

  // The machine code for each instruction set, compiled on first use.
  struct Functions {
    void (*compute)(const double* inputs, void* results, float* constants);
    LoopFunction loop;
  };
  mutable Functions cpu_functions[Targets::kMaxCount] = {};

  explicit Body(py::object object) : python_body(std::move(object)) {
    if (operands.size() > kMaxOperands || std::max({inputs.size(), outputs.size(), scalars.size()}) > kMaxBindings ||
        py::len(python_body.attr("constants")) > kMaxConstants)
      throw py::value_error("a pass exceeds MAX_OPERANDS, MAX_BINDINGS or MAX_CONSTANTS");
    traits.operand_count = int(operands.size());
    traits.moment_count = get_attribute<int>(python_body, "moment_count");
    traits.sum_count = get_attribute<int>(python_body, "sum_slot_count");
    traits.maximum_count = get_attribute<int>(python_body, "max_slot_count");
    traits.reads = get_attribute<u32>(python_body, "read_mask");
    traits.writes = get_attribute<u32>(python_body, "write_mask");
    traits.has_absmax = get_attribute<u32>(python_body, "absmax_mask");
    traits.has_idle_elements = get_attribute<u32>(python_body, "idle_mask");
    traits.checks_finite = overflow_setting >= 0;
    traits.is_update = get_attribute<bool>(python_body, "is_update");
    traits.rounds_stochastically = get_attribute<bool>(python_body, "rounds_stochastically");
    traits.ignores_zero_tiles = get_attribute<bool>(python_body, "ignores_zero_tiles");
    int k = 0;
    for (const py::handle operand : python_body.attr("operands")) {
      traits.access[k] = parse_enum<Access>(operand.attr("access"), {"direct", "broadcast", "summed", "maximized"});
      if (traits.access[k] > Access::broadcast) reduced_mask |= 1u << k;
      ++k;
    }
  }
};

struct Pass {
  std::vector<std::shared_ptr<Body>> bodies;  // By program. Null for a program with no work in this pass.
  int buffer_index;                           // The index of its reduction buffer, or -1.
  int sum_count, maximum_count;
  bool has_partials;

  explicit Pass(const py::handle& object)
      : buffer_index(get_attribute<int>(object, "buffer_index")),
        sum_count(get_attribute<int>(object, "sum_slot_count")),
        maximum_count(get_attribute<int>(object, "max_slot_count")),
        has_partials(get_attribute<bool>(object, "reduces_partials")) {
    for (const py::handle body : object.attr("bodies"))
      bodies.push_back(body.is_none() ? nullptr : get_attribute<std::shared_ptr<Body>>(body, "native"));
  }
};

// What a program requires of a descriptor.
struct ProgramRequirements {
  u32 operand_count, scalar_count, scratch_count;
  bool is_matrix, has_slices;
  std::vector<Axes> factored_arrays;

  explicit ProgramRequirements(const py::handle& object)
      : operand_count(get_attribute<u32>(object, "operand_count")),
        scalar_count(get_attribute<u32>(object, "scalar_count")),
        scratch_count(get_attribute<u32>(object, "scratch_count")),
        is_matrix(get_attribute<bool>(object, "is_matrix")),
        has_slices(get_attribute<bool>(object, "has_slices")),
        factored_arrays(get_attribute_list<Axes>(object, "workspace")) {}
};

struct Schedule {
  std::vector<Pass> passes;
  std::vector<ProgramRequirements> requirements;  // By program.
  int buffer_count;
  bool flushes_subnormals;

  explicit Schedule(const py::handle& object)
      : passes(get_attribute_list<Pass>(object, "passes")),
        requirements(get_attribute_list<ProgramRequirements>(object, "requirements")),
        buffer_count(get_attribute<int>(object, "reduction_buffer_count")),
        flushes_subnormals(get_attribute<bool>(object, "flushes_subnormals")) {}
};

}  // namespace mta
