// The CPU back end: an optimised program in, an object file out. docs/cpu.md tells how tiles become loops.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "backend/cpu/target.h"
#include "ir/ir.h"

namespace zellige::cpu {

inline constexpr int64_t kMaxArenaBytes = int64_t{1} << 30;
inline constexpr int kArenaAlignment = 64;
inline constexpr int kLocks = 1024;

// Each grid becomes one function that runs one index, and one int64_t: the bytes of arena that the function needs.
//
// `arguments` holds the grid's parameters in order. A scalar takes one slot, and lies at its start in its own dtype.
// An array takes its address, then its sizes, then its strides in bytes. All threads of a launch share kLocks `locks`,
// which start as zeros. It may store past the caches, so a thread needs a full fence before it says that it is done.
using GridFunction = void(const int64_t* arguments, void* arena, int32_t* locks, int32_t index);
std::string function_symbol(int grid);
std::string arena_symbol(int grid);
std::vector<ir::Value> parameters_of(const ir::Op& grid);
inline int slots_of(const ir::Type& type) { return type.is_array() ? 1 + 2 * type.rank() : 1; }

// Each step of a `for` reads an int32 of the process. If that is not zero, it calls an `int32_t()`, and if that gives
// anything but zero, the function returns at once, holding no lock. The loader defines both.
inline constexpr char kInterruptWordSymbol[] = "zellige_interrupt_word";
inline constexpr char kMustStopSymbol[] = "zellige_must_stop";

// Whether it moves the rows of this `load_pages` whole. It must see no other. In page_access.cpp.
bool takes_pages(const ir::Program& program, const ir::Op& op);

// Throws CompileError if a grid needs more than kMaxArenaBytes. The code calls only memcpy, memset and the above.
std::string compile(const ir::Program& program, const Target& target);

std::string llvm_ir(const ir::Program& program, const Target& target);
std::string explain(const ir::Program& program, const Target& target);  // in explain.cpp

// Each grid after it has been oriented, and then with its steps and buffers. In listing.cpp.
struct Stages {
  std::string oriented, steps;
};
Stages list_stages(const ir::Program& program, const Target& target);

// Names all that `compile` depends on, besides its arguments and zellige's own build.
std::string toolchain();

}  // namespace zellige::cpu
