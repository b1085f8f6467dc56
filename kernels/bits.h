// Iteration over bit masks of operands.
#pragma once

#include "table.h"

namespace mta {

// Static, so that each instruction set has its own copy.
template <class Visitor>
__attribute__((always_inline)) static inline void for_each_bit(u32 mask, Visitor visit) {
  for (; mask; mask &= mask - 1) visit(__builtin_ctz(mask));
}

}  // namespace mta
