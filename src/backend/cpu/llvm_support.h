// What every user of LLVM's C API needs: ownership, messages, and one lock.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <type_traits>

namespace zellige::cpu {

template <auto dispose>
struct Disposer {
  void operator()(auto* object) const { dispose(object); }
};

template <class Ref, auto dispose>
using Owned = std::unique_ptr<std::remove_pointer_t<Ref>, Disposer<dispose>>;

// Copies a message that LLVM allocated, and frees it.
std::string take_message(char* message);

// Sets LLVM up on first use. Hold the lock while LLVM works: fork waits for it, so that a child never inherits one of
// LLVM's own locks from a thread that it lacks.
[[nodiscard]] std::unique_lock<std::mutex> lock_llvm();

}  // namespace zellige::cpu
