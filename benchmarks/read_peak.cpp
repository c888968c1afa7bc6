// The ceiling on reading memory: each OpenMP thread goes once through its part of a buffer, as `streams` runs at once.
#include <cstdint>

#ifndef VECTOR_BYTES
#define VECTOR_BYTES 16
#endif

using Vector = uint32_t __attribute__((vector_size(VECTOR_BYTES), aligned(1)));

constexpr int64_t kStep = 256;

extern "C" uint32_t read_all(const char* data, int64_t bytes, int streams) {
  const int64_t run = bytes / streams / kStep * kStep;
  uint32_t total = 0;
#pragma omp parallel reduction(^ : total)
  {
    Vector seen = {};
#pragma omp for schedule(static)
    for (int64_t offset = 0; offset < run; offset += kStep) {
      for (int stream = 0; stream < streams; ++stream) {
        const auto* vectors = reinterpret_cast<const Vector*>(data + stream * run + offset);
#pragma GCC unroll 16
        for (int i = 0; i < kStep / VECTOR_BYTES; ++i) seen ^= vectors[i];
      }
    }
    for (int lane = 0; lane < VECTOR_BYTES / 4; ++lane) total ^= seen[lane];
  }
  return total;
}
