// What can be told of a traced value from the ops that made it, before any pass has run.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "ir/ir.h"

namespace zellige::lang {

class Facts {
 public:
  void note(const ir::Op& op);
  void note_not_negative(ir::Value counter) { at(counter).is_not_negative = true; }
  void note_carried(ir::Value carried, ir::Value initial) { at(carried).sources = {initial}; }
  // For a flow that the ops do not show, as through scratch.
  void note_read_from(ir::Value value, ir::Value source) {
    if (value > source && !constant(value)) at(value).sources.push_back(source);
  }

  std::optional<ir::Scalar> constant(ir::Value value) const;

  // These take integers, and say no where they cannot tell.
  bool is_not_negative(ir::Value value) const { return of(value).is_not_negative; }
  bool are_equal(ir::Value a, ir::Value b) const;
  bool is_at_least(ir::Value a, ir::Value b) const;
  bool is_multiple(ir::Value value, int64_t of_number, int depth = 8) const;

  bool is_computed_from(ir::Value value, ir::Value source) const;
  // Whether it is computed from a load of the array, or of another view of the same memory.
  bool is_loaded_from(ir::Value value, ir::Value array) const;
  ir::Value memory_of(ir::Value array) const;
  bool is_step_scratch(ir::Value array) const { return of(memory_of(array)).kind == ir::OpKind::Scratch; }

 private:
  struct Fact {
    std::optional<ir::OpKind> kind;  // none for a parameter or a block's argument
    int axis = 0;
    bool is_not_negative = false;
    ir::Scalar number;
    std::vector<ir::Value> sources;
  };

  Fact& at(ir::Value value);
  const Fact& of(ir::Value value) const;
  bool gives_no_negative(const ir::Op& op) const;
  bool are_equal(ir::Value a, ir::Value b, int& fuel) const;
  bool is_at_least(ir::Value a, ir::Value b, int& fuel) const;
  bool any_source(ir::Value value, ir::Value oldest, const std::function<bool(ir::Value)>& matches) const;

  std::vector<Fact> facts_;
};

}  // namespace zellige::lang
