// A stream that is being captured records its work in a CUDA graph, which may replay it at any later time.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "runtime/cuda/driver.h"

namespace zellige::runtime::cuda {

class Capture {
 public:
  // Nothing unless the stream is being captured.
  static std::optional<Capture> of(const ContextScope& context, void* stream);

  uint64_t id() const { return id_; }  // unique in the process
  // Holds `object` until the graph and all its copies are gone, and their replays are over.
  void keep(const ContextScope& context, std::shared_ptr<void> object) const;

 private:
  uint64_t id_ = 0;
  void* graph_ = nullptr;
};

// Drops what graphs have let go of. The driver says so on a thread that must not call it, so this comes later.
void drop_released_objects();

}  // namespace zellige::runtime::cuda
