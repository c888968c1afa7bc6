// What the CUDA back end makes of a program: source for NVRTC, and how to launch it.
#pragma once

#include <array>
#include <functional>
#include <string>
#include <vector>

#include "ir/ir.h"
#include "zellige/target.h"

namespace zellige::cuda {

// A GPU, and how exactly to multiply on it.
struct Target : zellige::Target {
  Target(const zellige::Target& gpu = "sm_90a") : zellige::Target(gpu) {}
  Target(std::string architecture, int shared_bytes) : zellige::Target(std::move(architecture), shared_bytes) {}

  bool allow_tf32 = false;  // products may round float32 operands to 10 bits of fraction
};

// A tiled tensor map over a whole `aligned` array of rank 5 or less, without interleaving, that fills with zeros.
struct TensorMapLayout {
  std::vector<int>
      axes;              // the array's axis for each of the map's dimensions, innermost first: axes[0] is the unit axis
  std::vector<int> box;  // elements along each dimension
  int swizzle_bytes = 128;  // 16 (none), 32, 64 or 128
  bool operator==(const TensorMapLayout&) const = default;
};

// One parameter of a kernel, taken from the top-level value `value`.
struct Parameter {
  enum class Kind : uint8_t {
    Scalar,       // in its own dtype
    Pointer,      // an array's first element
    Size,         // int32 size of `axis`
    Stride,       // int64 stride of `axis`, in elements
    TensorMap,    // a __grid_constant__ TensorMap
    Count,        // int32 number of grid indices; no value
    WorkCounter,  // pointer to a uint32 that is zero before and after, and that no other launch uses meanwhile
    Workspace,    // pointer to KernelLaunch::workspace_bytes for each block, which belong to this launch; no value
  };
  Kind kind = Kind::Scalar;
  ir::Value value;
  int axis = 0;
  TensorMapLayout map;
};

struct KernelLaunch {
  std::string name;  // of an extern "C" __global__ function
  std::vector<Parameter> parameters;
  int threads = 128;
  int shared_bytes = 0;  // dynamic
  int workspace_bytes = 0;
  // 0: one block for each index. Otherwise the blocks loop over the indices, and at most this many are launched for
  // each multiprocessor.
  int blocks_per_multiprocessor = 0;
};

struct Module {
  // The primitives as inline PTX. NVRTC compiles prelude + kernels; the emulator puts its own primitives in its place.
  std::string prelude;
  std::string kernels;
  std::vector<KernelLaunch> launches;  // one for each grid
  std::string explanation;             // in plain words: which path each load, dot and store took, and why
};

// Whether an op gains enough from an `aligned` array to repay compiling for that case on its own.
bool asks_for_alignment(const ir::Program& program, const ir::Op& access);

// Gets the IR, or a grid's low-level form, after each stage.
using Observer = std::function<void(std::string_view stage, const std::string& text)>;

// Throws CompileError if its tiles are too large for the target.
Module generate(const ir::Program& optimised, const Target& target, const Observer& observe = {});

}  // namespace zellige::cuda
