// One launch of a grid, as qemu.cpp writes it to the runner's input:
//
//   Launch, the arguments, each Region followed by its bytes, and then each Pointer
//
// The runner answers with the bytes of every region.
#pragma once

#include <stdint.h>

namespace zellige::test::aarch64 {

struct Launch {
  int64_t indices, arguments, regions, pointers;
};

// Memory that one or more arrays span.
struct Region {
  int64_t address, bytes;
};

// An argument that holds an address.
struct Pointer {
  int64_t argument, region;
};

}  // namespace zellige::test::aarch64
