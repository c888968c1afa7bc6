#include "backend/cpu/llvm_support.h"

#include <llvm-c/Core.h>
#include <llvm-c/ErrorHandling.h>
#include <llvm-c/Target.h>
#include <pthread.h>

#include "support/check.h"

namespace zellige::cpu {
namespace {

constinit std::mutex llvm_mutex;

// Registered at load time, because fork takes locks in the reverse order of registration, and this is the innermost.
[[gnu::constructor(101)]] void hold_llvm_across_fork() {
  const auto unlock = [] { llvm_mutex.unlock(); };
  pthread_atfork([] { llvm_mutex.lock(); }, unlock, unlock);
}

// LLVM would end the process on return. Unwinding through it only leaks.
[[noreturn]] void throw_fatal_error(const char* reason) { ZL_UNREACHABLE("LLVM failed: ", reason); }

}  // namespace

std::string take_message(char* message) {
  const Owned<char*, LLVMDisposeMessage> owner(message);
  return message ? message : "";
}

std::unique_lock<std::mutex> lock_llvm() {
  std::unique_lock lock(llvm_mutex);
  static constinit bool ready = false;
  if (!ready) {
    ZL_ASSERT(!LLVMInitializeNativeTarget() && !LLVMInitializeNativeAsmPrinter(), "LLVM does not support this CPU");
    LLVMInstallFatalErrorHandler(throw_fatal_error);
    ready = true;
  }
  return lock;
}

}  // namespace zellige::cpu
