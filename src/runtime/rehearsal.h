// A process that `zellige precompile` starts stands in for another machine. Its kernels are scheduled as they would be
// there, and each that it launches or records is compiled for that machine too. They still run here, so the program
// sees true results and takes its usual path.
#pragma once

#include <vector>

#include "zellige/target.h"

namespace zellige::runtime {

struct Rehearsal {
  int threads = 0;  // of the other machine; 0 for as many as here
  // The first decides the schedules. After a GPU come the CPUs that may host it, which plan its masks.
  std::vector<Target> targets;
};

// Null in any other process. The command passes it in the private variable ZELLIGE_REHEARSAL, as "0 sm_90a avx2".
const Rehearsal* rehearsal();

}  // namespace zellige::runtime
