#include <pthread.h>

#include "zellige/cache.h"

namespace zellige {
namespace {

std::mutex mutex;

[[maybe_unused]] const int kForkHandlers =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });

}  // namespace

std::unique_lock<std::mutex> detail::lock_caches() { return std::unique_lock(mutex); }

}  // namespace zellige
