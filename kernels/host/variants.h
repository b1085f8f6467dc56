// Selects a tensor's program by its number of dimensions. mta/tracing/variants.py describes the variants.
#pragma once

#include <pybind11/stl.h>

#include "host/tensor.h"

namespace mta {

// ProgramVariant in mta/runtime/launch.py describes the members.
struct ProgramVariant {
  u32 program;
  bool is_factored, reads_sizes;
  u32 input_count;
  py::object error;

  explicit ProgramVariant(const py::handle& object) {
    std::tie(program, is_factored, reads_sizes, input_count, error) =
        object.cast<std::tuple<u32, bool, bool, u32, py::object>>();
  }

  // A cached descriptor stays valid while this is unchanged.
  u64 get_guard() const { return input_count << 2 | reads_sizes << 1 | error.is_none(); }
};

struct ProgramVariants : std::vector<ProgramVariant> {
  ProgramVariants() = default;
  explicit ProgramVariants(const py::handle& object) {
    for (const py::handle variant : object) emplace_back(variant);
    if (size() < 2) throw py::value_error("expected at least 2 program variants, got " + std::to_string(size()));
  }

  // Returns the index of the variant for `view`, or raises if the traced function does not support that tensor.
  u8 select(const TensorView& view, const Label& label) const {
    const size_t index = size() == 2 ? view.ndim >= 2 : std::min<size_t>(view.ndim, size() - 1);
    const ProgramVariant& variant = (*this)[index];
    if (!variant.error.is_none()) {
      const std::string message =
          label.format() + " has shape " + view.format_attribute("shape") + ": " + std::string(py::str(variant.error));
      py::set_error(py::type::handle_of(variant.error), message.c_str());
      throw py::error_already_set();
    }
    if (view.is_complex && (variant.reads_sizes || variant.input_count))
      throw py::value_error(label.format() + " has dtype " + view.format_attribute("dtype") +
                            ", but size() and step inputs need a real tensor");
    return u8(index);
  }
};

}  // namespace mta
