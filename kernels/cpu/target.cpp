// Compiled once per instruction set, which MTA_TARGET names. It has no static initializers, so nothing here runs before
// the host has checked that the processor supports that instruction set.
#include "cpu/vector.h"

#include "cpu/multi_tensor_apply.h"

namespace mta::MTA_TARGET {

template <class Format>
FormatInfo describe_format(const char* name) {
  const bool is_fp32 = Format::kDtype == Dtype::float32 && Format::kElementsPerAux == kNoAux;
  const bool is_packed = kIsPacked<typename Format::Code>;
  return {name,
          Format::kDtype,
          Format::kAuxDtype,
          Format::kElementsPerAux,
          Format::kBlockSize,
          is_packed ? 0 : int(sizeof(typename Format::Code)),
          is_fp32,
          Format::kLosesInfinity,
          Format::kIsSalted,
          is_packed,
          &FormatTileCodec<Format>::kFunctions};
}

// Each MTA_FORMAT specializes this for the next kIndex.
template <int kIndex>
void register_format(DispatchTable&) {}

}  // namespace mta::MTA_TARGET

#define MTA_FORMAT(name, ...)                                                  \
  template <>                                                                  \
  void register_format<__COUNTER__>(DispatchTable & table) {                   \
    table.formats[table.format_count++] = describe_format<__VA_ARGS__>(#name); \
  }

#include "formats/all.h"

namespace mta::MTA_TARGET {

template <int kCount>
void register_formats(DispatchTable& dispatch_table) {
  static_assert(kCount <= DispatchTable::kCapacity);
  if constexpr (kCount > 1) register_formats<kCount - 1>(dispatch_table);
  register_format<kCount - 1>(dispatch_table);
}

void fill_dispatch_table(DispatchTable& dispatch_table) {
  register_formats<__COUNTER__>(dispatch_table);
  dispatch_table.lane_count = kLanes;
  dispatch_table.run_loop = run_loop;
}

}  // namespace mta::MTA_TARGET
