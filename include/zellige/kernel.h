#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "zellige/array.h"
#include "zellige/target.h"

namespace zellige {

namespace runtime {
struct KernelAccess;
}
namespace ir {
struct Program;
}

// An int64_t serves an integer or bool parameter, and a double a float one.
using Argument = std::variant<ArrayView, int64_t, double>;
using Arguments = std::span<const Argument>;

struct KernelListing {
  std::string ir;           // after the passes
  std::string source;       // LLVM IR or CUDA C++
  std::string explanation;  // in plain words: which path each load, product and store took, and why
};

// A program that compiles itself on first use, for each device and each class of arguments (which axis has unit stride,
// whether it is aligned). Copies share their compiled code, and any thread may call them.
class Kernel {
 public:
  explicit Kernel(ir::Program program);
  // Throws CompileError unless the text is that of a valid kernel.
  static Kernel parse(std::string_view text);
  // Its IR as it was traced, before any pass.
  const std::string& text() const;

  // Runs on the device that holds the arrays. On a GPU it only enqueues the work.
  void operator()(Arguments arguments, const Stream& stream = {}) const;
  // Runs host arrays on a given CPU target.
  void run_on(const Target& target, Arguments arguments) const;
  // Runs host arrays through the interpreter: slow, and independent of the optimiser and the code generators.
  // `observer` gets the values that the kernel observes, in order; each view lasts until it returns.
  using Observer = std::function<void(const std::string& name, const ArrayView& value)>;
  void interpret(Arguments arguments, const Observer& observer = {}) const;

  // These look only at the classes of the arguments, so they need neither the target's hardware nor any data.
  std::string ir(Arguments arguments) const;
  std::string source(Arguments arguments, const Target& target) const;
  std::string explain(Arguments arguments, const Target& target) const;
  KernelListing list(Arguments arguments, const Target& target) const;  // all three, from one run of the compiler

  // The scalar parameters, by number, that decide no size and no `require`, so that the host need not know them.
  std::vector<int> loadable_parameters() const;
  // The kernel that takes an array of no axes, on its device, in place of each of these.
  Kernel load_parameters(const std::vector<int>& numbers) const;

  // Under `zellige precompile`, compiles what a launch would, and runs nothing. Otherwise it does nothing.
  void precompile(Arguments arguments) const;

 private:
  friend struct runtime::KernelAccess;
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace zellige
