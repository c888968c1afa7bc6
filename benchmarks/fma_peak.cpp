// The float32 FMA ceiling of this CPU, in vectors of VECTOR_BYTES, on every OpenMP thread at once.
#include <cstdint>

#ifndef VECTOR_BYTES
#define VECTOR_BYTES 16
#endif

using Vector = float __attribute__((vector_size(VECTOR_BYTES)));

// Enough independent chains to hide the latency of two FMA units, and few enough to stay in 16 registers.
constexpr int kChains = 12;

// Returns the number of floating-point operations done. The operands come from outside so that nothing folds.
extern "C" double run_chains(int64_t steps, float factor, float addend, float* sink) {
  double operations = 0;
  float total = 0;
#pragma omp parallel reduction(+ : operations, total)
  {
    Vector chains[kChains];
#pragma GCC unroll 12
    for (int chain = 0; chain < kChains; ++chain) chains[chain] = Vector{} + static_cast<float>(chain);
    for (int64_t step = 0; step < steps; ++step) {
#pragma GCC unroll 12
      for (Vector& chain : chains) chain = chain * factor + addend;
    }
    Vector sum = {};
#pragma GCC unroll 12
    for (const Vector& chain : chains) sum += chain;
    for (int lane = 0; lane < VECTOR_BYTES / 4; ++lane) total += sum[lane];
    operations += 2.0 * static_cast<double>(steps) * kChains * VECTOR_BYTES / 4;
  }
  *sink = total;
  return operations;
}
