#pragma once

#include "generator.h"

namespace zellige::test {

// Every cast, and every exact op of one or two operands, on every dtype that it takes. A few random programs would
// seldom put a rare op and an extreme value together.
RandomProgram every_op_on_wild_values(uint64_t seed);

}  // namespace zellige::test
