#include "fiber.h"

#include <sys/mman.h>

#include <new>
#include <vector>

namespace emulator {
namespace {

constexpr size_t kStackBytes = 1 << 20;
constexpr size_t kGuardBytes = 64 << 10;

char* stack_bottom(size_t number) {
  static auto* const stacks = new std::vector<char*>;
  while (stacks->size() <= number) {
    void* memory = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    mprotect(memory, kGuardBytes, PROT_NONE);
    stacks->push_back(static_cast<char*>(memory) + kGuardBytes);
  }
  return (*stacks)[number];
}

}  // namespace

#if defined(__x86_64__)

// swapcontext makes a system call; this only swaps the registers that a callee must keep.
extern "C" void emulator_switch_stacks(void** save, void* load);
asm(R"(
  .pushsection .text
  .hidden emulator_switch_stacks
  .globl emulator_switch_stacks
emulator_switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

void Context::start(size_t stack, void (*body)()) {
  // Staggered, so that the stacks do not all compete for the same cache sets.
  void** top = reinterpret_cast<void**>(stack_bottom(stack) + kStackBytes - stack % 61 * 64);
  top[-1] = nullptr;  // body's return address
  top[-2] = reinterpret_cast<void*>(body);
  stack_pointer_ = static_cast<void*>(top - 8);
}

void Context::switch_to(Context& next) { emulator_switch_stacks(&stack_pointer_, next.stack_pointer_); }

#else

void Context::start(size_t stack, void (*body)()) {
  getcontext(&context_);
  context_.uc_stack = {.ss_sp = stack_bottom(stack), .ss_size = kStackBytes};
  makecontext(&context_, body, 0);
}

void Context::switch_to(Context& next) { swapcontext(&context_, &next.context_); }

#endif

}  // namespace emulator
