// Plans in kernels of your own: the blocks of keys that each block of queries must visit.
//
//   const Visits visits(64, 64);
//   grid(..., [&](const Expr& index) {
//     const Visits::Row row = visits.row(b, h, block);
//     loop(0, row.count, [&](const Expr& number) {
//       const Visits::Visit visit = visits.visit(row, number);
//       const Expr keys = k.load({b, h, rows(visit.first_key, 64), cols(0, 128)});
//       const Expr scores = visits.hide(visit, dot(queries, transpose(keys)), -INFINITY);
//       ...
#pragma once

#include <memory>
#include <vector>

#include "zellige/language.h"
#include "zellige/plan.h"

namespace zellige {

namespace lang {

class Visits {
 public:
  // Outside any grid. It declares the kernel's next parameters, which take a PlanArguments of the same block shape.
  // A block has 1 to 256 queries, and a multiple of 32 keys up to 256.
  Visits(int queries, int keys);

  Expr q_len() const;
  Expr kv_len() const;

  struct Row {
    Expr count;  // of its visits
    Expr first_visit;
  };
  // For the queries from `block * queries` on. `b` counts only if the plan was given a batch, and `h` only if it was
  // given heads. Outside the plan there are no visits.
  Row row(const Expr& b, const Expr& h, const Expr& block) const;

  struct Visit {
    Expr first_key;  // ascending within a row
    Expr tile;
  };
  Visit visit(const Row& row, const Expr& number) const;

  // Puts `filler` wherever the mask hides a pair of this queries x keys tile. A wholly visible block costs nothing.
  // Keys past the plan's length become padding.
  // Where a device finds that the mask reads beyond a table, that block of queries has one visit, whose floats are NaN.
  Expr hide(const Visit& visit, const Expr& scores, const Expr& filler) const;

 private:
  struct Data;
  std::shared_ptr<const Data> data_;
};

}  // namespace lang

// A plan's tables on one device. Keep it until the kernel's call has returned.
class PlanArguments {
 public:
  PlanArguments(const Plan& plan, int queries, int keys, Device device, const Stream& stream = {});

  void append_to(std::vector<Argument>& arguments) const;

 private:
  struct Data;
  std::shared_ptr<const Data> data_;
};

}  // namespace zellige
