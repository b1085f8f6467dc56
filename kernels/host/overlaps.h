// Rejects memory that one descriptor writes and another accesses, because descriptors are processed concurrently.
#pragma once

#include <map>

#include "host/batch.h"

namespace mta {

class OverlapCheck {
  struct Range {
    uintptr_t begin, end;
    u32 label;
    bool is_written, has_gaps;
  };
  std::vector<Range> ranges;
  std::vector<Label> labels;
  std::map<u32, py::tuple> patterns;  // By label, for non-dense ranges: the shape, and the strides in bytes.

  [[noreturn]] void throw_overlap(const Range& one, const Range& other) const {
    throw py::value_error(labels[one.label].format() + " shares memory with " + labels[other.label].format() +
                          ", and one of them is written: list each tensor once");
  }

  void check_dense(const Range* first, const Range* last) const {
    const Range *last_ending = nullptr, *last_ending_written = nullptr;
    for (const Range* range = first; range != last; ++range) {
      const Range* other = range->is_written ? last_ending : last_ending_written;
      if (other && other->end > range->begin) throw_overlap(*range, *other);
      if (!last_ending || range->end > last_ending->end) last_ending = range;
      if (range->is_written && (!last_ending_written || range->end > last_ending_written->end))
        last_ending_written = range;
    }
  }

  // Non-dense views may interleave without sharing an element, so Python compares their elements.
  void check_interleaved(const Range* first, const Range* last) const {
    py::list views;
    for (const Range* range = first; range != last; ++range) {
      const py::tuple pattern =
          range->has_gaps ? patterns.at(range->label)
                          : py::tuple(py::make_tuple(py::make_tuple(range->end - range->begin), py::make_tuple(1)));
      views.append(py::make_tuple(pattern[0], pattern[1], range->begin - first->begin, range->is_written));
    }
    const py::object pair = torch.helpers.attr("find_overlap")(py::tuple(views));
    if (!pair.is_none())
      throw_overlap(first[pair[py::int_(0)].cast<size_t>()], first[pair[py::int_(1)].cast<size_t>()]);
  }

 public:
  void add(const TensorView& view, bool is_written, const Label& label) {
    if (view.numel == 0) return;
    const bool has_gaps = !view.is_dense();
    i64 last = view.numel - 1;
    if (has_gaps) {
      py::list shape, strides;
      last = 0;
      for (int d = 0; d < view.ndim; ++d) {
        last += (view.shape[d] - 1) * view.strides[d];
        shape.append(view.shape[d]);
        strides.append(view.strides[d] * view.itemsize);
      }
      shape.append(view.itemsize);
      strides.append(1);
      patterns[u32(labels.size())] = py::make_tuple(py::tuple(shape), py::tuple(strides));
    }
    const auto begin = reinterpret_cast<uintptr_t>(view.data);
    ranges.push_back({begin, begin + (last + 1) * view.itemsize, u32(labels.size()), is_written, has_gaps});
    labels.push_back(label);
  }

  // Also stores the written address ranges in `batches`.
  void finish(const TensorBatches& batches) {
    // Allocators return runs of ascending addresses, on which a merge sort is faster than a quicksort.
    std::stable_sort(ranges.begin(), ranges.end(), [](const Range& a, const Range& b) { return a.begin < b.begin; });
    decltype(DescriptorTable::written_ranges) written;
    written.reserve(ranges.size());
    // Each iteration handles one maximal sequence of overlapping ranges.
    for (const Range *first = ranges.data(), *ranges_end = first + ranges.size(), *last; first != ranges_end;
         first = last) {
      uintptr_t end = first->end;
      bool is_written = false, has_gaps = false;
      for (last = first; last != ranges_end && last->begin < end; ++last) {
        end = std::max(end, last->end);
        is_written |= last->is_written;
        has_gaps |= last->has_gaps;
      }
      if (!is_written) continue;
      if (last - first > 1) has_gaps ? check_interleaved(first, last) : check_dense(first, last);
      written.emplace_back(first->begin, end);
    }
    for (const auto& batch : batches.all) batch->table->written_ranges = written;
  }
};

}  // namespace mta
