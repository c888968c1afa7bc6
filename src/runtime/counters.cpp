#include "runtime/counters.h"

namespace zellige {
namespace {

Stats totals;

int64_t read(int64_t Stats::*counter) { return __atomic_load_n(&(totals.*counter), __ATOMIC_RELAXED); }

}  // namespace

void runtime::count(int64_t Stats::*counter) { __atomic_fetch_add(&(totals.*counter), 1, __ATOMIC_RELAXED); }

void count_plan() { runtime::count(&Stats::plans); }

Stats stats() {
  return {read(&Stats::compiles), read(&Stats::cache_hits), read(&Stats::disk_hits), read(&Stats::launches),
          read(&Stats::plans)};
}

}  // namespace zellige
