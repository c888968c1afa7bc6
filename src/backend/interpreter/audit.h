// Faults that a run shows and a trace cannot: a result's element that nothing writes, and steps that race.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>

#include "ir/frame.h"
#include "ir/ir.h"

namespace zellige::interpreter {

class Audit {
 public:
  // Fills the results with NaN, so that reading what was never written shows.
  Audit(const ir::Program& program, const ir::Frame& frame);

  void start_step(int grid, int64_t step) { grid_ = grid, step_ = step; }
  // Before `op` writes `value` there, or adds it. `array` is no view. Steps may write the same value to one place.
  void note_write(const ir::Op& op, ir::Value array, const void* address, ir::Scalar value);
  void require_results_written() const;

 private:
  struct Write {
    int grid, line;
    int64_t step;
    bool adds;
    bool is_shared;  // an earlier step of that grid wrote there too
    bool is_set;     // by anything but an addition
  };

  std::string name_of(ir::Value array) const;

  const ir::Program& program_;
  const ir::Frame& frame_;
  std::unordered_map<const void*, Write> writes_;
  int grid_ = 0;
  int64_t step_ = 0;
};

}  // namespace zellige::interpreter
