// The C functions that PyTorch offers through DLPack, which are many times quicker than those in Python.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>

namespace zellige::python {

using Description = nanobind::dlpack::dltensor;

inline void* data_of(const Description& description) {
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(description.data) + description.byte_offset);
}

struct OwnedTensor {
  uint32_t major_version, minor_version;
  void* owner;
  void (*release)(OwnedTensor*);
  uint64_t flags;
  Description description;
};

// The start of DLPack's table, in version 1. Each function gives 0 on success.
struct Exchange {
  using Report = void (*)(void* context, const char* kind, const char* message);

  uint32_t major_version, minor_version;
  const Exchange* older;
  int (*allocate)(Description* like, OwnedTensor** made, void* context, Report report);  // needs no GIL
  void (*unused[2])();
  int (*describe)(void* tensor, Description* description);  // borrows
};

// Null in an older PyTorch. It needs the GIL.
const Exchange* torch_exchange();

}  // namespace zellige::python
