#pragma once

#include <optional>

#include "attention/schedule.h"
#include "zellige/function.h"

namespace zellige::attend {

// Of a sorted call. An array that the kernel meets once for each block, not in each visit, may stay in the user's
// order.
struct LeftInPlace {
  bool queries = false;  // forward, q and the results; backward, those results, the lse's gradient and dq
  bool keys = false;     // backward only: k, v and their gradients

  bool operator==(const LeftInPlace&) const = default;
};

// A kernel's part in keeping hidden data out of results; see repair.h.
enum class Repair : uint8_t { None, Marks, Redoes };

// With a schedule, all that attention's code depends on. Lengths, offsets, and a mask that comes as bit tiles are not
// part of it.
struct Variant {
  DType dtype = DType::F32;
  int head_size = 0, value_size = 0;
  bool has_visits = false;
  bool scales_first = false;  // the scale is not a plain positive number
  bool has_soft_cap = false;
  bool splits_keys = false;
  bool has_dropout = false;
  bool looks_up_positions = false;  // the tokens are sorted, and it matters where they were
  bool is_packed = false;           // see masks/sequences.h
  LeftInPlace left_in_place;
  Repair repair = Repair::None;
  std::optional<DType> sinks, kv_lens, offsets, seed;
  std::optional<lang::FunctionCode> score;
  std::optional<lang::FunctionCode> inline_mask;  // for visits without bits

  bool is_careful() const { return repair == Repair::Redoes; }
  bool operator==(const Variant&) const = default;
};

}  // namespace zellige::attend
