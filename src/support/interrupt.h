// Work that may take long reads one word, `interrupt_word`, at each step, and asks `must_stop` only if that is not
// zero. A timer thread sets the word a few times a second while a Watch lives.
#pragma once

#include <atomic>
#include <cstdint>

#include "zellige/interrupt.h"

namespace zellige {

extern std::atomic<int32_t> interrupt_word;

// Once true, it stays so for the rest of the call.
bool must_stop() noexcept;
[[gnu::noreturn]] void throw_interruption();

// While one lives, this thread does part of the work under that Watch, which may be null, and so stops with it.
class Helping {
 public:
  explicit Helping(const Watch* watch);
  ~Helping();
  Helping(const Helping&) = delete;
  Helping& operator=(const Helping&) = delete;

 private:
  const Watch* outer_;
};

inline bool may_be_interrupted() { return interrupt_word.load(std::memory_order_relaxed) != 0; }

}  // namespace zellige
