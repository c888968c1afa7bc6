#pragma once

#include <mutex>

namespace zellige {

// The one lock of all in-memory caches. Hold it only to look up or insert, never while building or destroying an entry.
// `fork` waits for it, so a child never finds it taken or a cache half changed.
[[nodiscard]] std::unique_lock<std::mutex> lock_caches();

}  // namespace zellige
