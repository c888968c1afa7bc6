// Loads and stores by the threads that compute move up to 16 bytes of a row in one instruction. What can be known about
// that while compiling is here; alignment and the ends of the live part are tested at run time, once for each tile.
#pragma once

#include <string>

#include "backend/cuda/facts.h"

namespace zellige::cuda {

inline constexpr int kMaxRun = 8;

// Empty if the access can move two or more elements at once.
std::string why_no_runs(const Facts& facts, const ir::Op& access);

// How many elements it moves at once, if a thread has `held` neighbours.
int run_of(const Facts& facts, const ir::Op& access, int held);

// Whether lanes trade elements before an atomic add, so that each instruction covers whole stretches of 32 bytes.
bool adds_traded_pairs(const Facts& facts, const ir::Op& access, const RegisterLayout& layout);

}  // namespace zellige::cuda
