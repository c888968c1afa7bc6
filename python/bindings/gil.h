// Giving up and taking Python's lock. Use these and not nanobind's, for two reasons:
// - Only the main thread can run signal handlers, so it must look for signals in the middle of a long call.
// - Once the interpreter is finalising, Python ends any other thread that wants the lock by unwinding its stack, which
//   aborts the process if that crosses a destructor or nanobind. Such a thread sleeps until the process ends instead.
#pragma once

#include <cxxabi.h>
#include <nanobind/nanobind.h>

#include <optional>
#include <utility>

#include "zellige/interrupt.h"

namespace zellige::python {

namespace nb = nanobind;

// Once, when the module is imported.
void watch_interpreter();

[[noreturn]] void sleep_until_exit();

// For a step that takes the lock, or that runs Python's code, which may give it up and take it again.
template <class Step>
decltype(auto) unless_exiting(const Step& step) {
  try {
    return step();
  } catch (const abi::__forced_unwind&) {
    sleep_until_exit();
  }
}

template <class... Arguments>
nb::object call_python(nb::handle function, Arguments&&... arguments) {
  return unless_exiting([&] { return function(std::forward<Arguments>(arguments)...); });
}

class ReleasedGil {
 public:
  ReleasedGil();
  ~ReleasedGil();
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;

 private:
  std::optional<Watch> watch_;
  PyThreadState* state_;
};

using WithoutGil = nb::call_guard<ReleasedGil>;

// For work that another library has called, and in the midst of which no handler of the user's may run. On the main
// thread it stops the work if Ctrl-C would raise KeyboardInterrupt, and has the Python frame that waits raise that.
std::optional<Watch> watch_for_ctrl_c();

// On any thread, whether or not it has the lock.
class HeldGil {
 public:
  HeldGil();
  ~HeldGil();
  HeldGil(const HeldGil&) = delete;
  HeldGil& operator=(const HeldGil&) = delete;

 private:
  bool was_working_;
  PyGILState_STATE state_;
};

}  // namespace zellige::python
