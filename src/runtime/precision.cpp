#include "zellige/precision.h"

#include <utility>

namespace zellige {
namespace {

thread_local bool tf32_allowed = false;

}  // namespace

AllowTf32::AllowTf32(bool allowed) : before_(std::exchange(tf32_allowed, allowed)) {}

AllowTf32::~AllowTf32() { tf32_allowed = before_; }

bool AllowTf32::is_allowed() { return tf32_allowed; }

}  // namespace zellige
