// Selects the instruction set, and looks up formats by name.
#pragma once

#include <pybind11/pybind11.h>

#include <map>
#include <string>
#include <vector>

#include "cpu/dispatch_table.h"

namespace mta {

namespace py = pybind11;

class Targets {
  std::vector<std::pair<std::string, const DispatchTable*>> supported;  // The fastest last.
  size_t current;
  std::map<std::string, int> format_ids;

  void add_target(const char* name, void (*fill_dispatch_table)(DispatchTable&)) {
    auto* dispatch_table = new DispatchTable();  // Never freed, like the code that it points to.
    fill_dispatch_table(*dispatch_table);
    current = supported.size();
    supported.emplace_back(name, dispatch_table);
  }

 public:
  static constexpr size_t kMaxCount = 3;
  u8 fp32, bf16;
  const FormatInfo* formats;  // Every dispatch table lists the same formats in the same order.

  Targets() {
    add_target("baseline", baseline::fill_dispatch_table);
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) add_target("avx2", avx2::fill_dispatch_table);
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
      add_target("avx512", avx512::fill_dispatch_table);
#endif
    formats = get_dispatch_table(0).formats;
    for (int i = 0; i < get_dispatch_table(0).format_count; ++i) format_ids[formats[i].name] = i;
    fp32 = get_format_id("fp32"), bf16 = get_format_id("bf16");
  }

  size_t get_current_index() const { return current; }
  const DispatchTable& get_dispatch_table(size_t index) const { return *supported[index].second; }
  const std::string& get_name(size_t index) const { return supported[index].first; }

  std::vector<std::string> get_names() const {
    std::vector<std::string> result;
    for (const auto& target : supported) result.push_back(target.first);
    return result;
  }

  void select(const std::string& name) {
    std::string available;
    for (size_t i = 0; i < supported.size(); ++i) {
      if (supported[i].first == name) return void(current = i);
      available += (i ? ", " : "") + supported[i].first;
    }
    throw py::value_error("instruction set '" + name + "' is not available; this processor has: " + available);
  }

  u8 get_format_id(const std::string& name) const {
    const auto found = format_ids.find(name);
    if (found == format_ids.end()) throw py::value_error("no format is registered as '" + name + "'");
    return u8(found->second);
  }
};

inline Targets targets;

inline const FormatInfo& get_format_info(int id) { return targets.formats[id]; }

}  // namespace mta
