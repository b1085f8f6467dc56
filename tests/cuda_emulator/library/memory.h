// Device memory and pinned memory. Both come from the heap, where ASan can guard them.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>

#include "result.h"

namespace memory {

constexpr int kPinned = -1;

struct Allocation {
  size_t bytes;
  int device;  // An ordinal, or kPinned.
};

// It is never destroyed, because torch frees memory while the process exits.
inline auto& allocations = *new std::map<uintptr_t, Allocation>;

inline Result allocate(void** address, size_t bytes, int device) {
  if (posix_memalign(address, 512, bytes)) return kOutOfMemory;
  // Poison new memory, so that it does not read as zero. Filling a large allocation would commit its pages.
  if (bytes <= 20 << 20) std::memset(*address, 0xff, bytes);
  allocations[uintptr_t(*address)] = {bytes, device};
  return kSuccess;
}

inline Result deallocate(void* address) {
  if (address && !allocations.erase(uintptr_t(address))) return kInvalidValue;
  std::free(address);
  return kSuccess;
}

inline const Allocation* find_allocation(uintptr_t address) {
  auto iterator = allocations.upper_bound(address);
  if (iterator == allocations.begin()) return nullptr;
  --iterator;
  return address - iterator->first <= iterator->second.bytes ? &iterator->second : nullptr;
}

enum class Kind { kPageable, kPinned, kDevice };

inline Kind get_kind(const void* address) {
  const Allocation* allocation = find_allocation(uintptr_t(address));
  return !allocation ? Kind::kPageable : allocation->device == kPinned ? Kind::kPinned : Kind::kDevice;
}

inline bool is_mapped(uintptr_t address) {
  const uintptr_t page = getpagesize();
  return msync(reinterpret_cast<void*>(address / page * page), page, MS_ASYNC) == 0;
}

// Whether this word of a kernel's parameters points to pageable memory or to another device's. The words are untyped,
// but sizes and scalars do not fall in the high address range that the process has mapped.
inline bool is_inaccessible_pointer(uintptr_t word, int device) {
  if (word >> 46 == 0 || word >> 48 != 0) return false;
  const Allocation* allocation = find_allocation(word);
  return allocation ? allocation->device != kPinned && allocation->device != device : is_mapped(word);
}

}  // namespace memory
