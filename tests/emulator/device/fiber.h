#pragma once

#include <cstddef>

#if !defined(__x86_64__)
#include <ucontext.h>
#endif

namespace emulator {

// Where a fiber, or the code that runs the fibers, left off.
class Context {
 public:
  // Readies a fiber on the pooled stack of this number. `body` must never return.
  void start(size_t stack, void (*body)());
  void switch_to(Context& next);

 private:
#if defined(__x86_64__)
  void* stack_pointer_ = nullptr;
#else
  ucontext_t context_;
#endif
};

}  // namespace emulator
