// A loop over one thread's elements of a tile, in which fused values are computed as they are asked for.
#pragma once

#include <array>
#include <map>
#include <string>
#include <utility>

#include "backend/cuda/emitter.h"
#include "backend/cuda/window.h"

namespace zellige::cuda {

// The C++ of an elementwise op or a gather, given that of its operands. An array's place is ignored.
std::string apply(Emitter& emitter, const ir::Op& op, const std::vector<std::string>& operands);
std::vector<std::string> scalar_operands(Emitter& emitter, const ir::Op& op);

// The line that a scatter writes one element with, if `condition` holds too.
std::string scatter(Emitter& emitter, const ir::Op& op, const std::vector<std::string>& operands,
                    const std::string& condition);

class ElementLoop {
 public:
  // Throws CompileError if the layout gives a thread too many elements.
  ElementLoop(Emitter& emitter, const RegisterLayout& layout);

  // The current element of a scalar or a tile, broadcast as needed.
  std::string element(ir::Value value);
  std::string element(const Registers& registers, const Extents& extents);
  std::vector<std::string> operands(const ir::Op& op);
  // The current element of a tile that its defining op is to compute here.
  std::string compute(ir::Value tile);

  std::string slot(int axis);
  std::string position(int axis);
  // The position, or the last real one if this is padding.
  std::string clamped_position(int axis);
  // Conditions, which are empty when they always hold: that the element is no padding along an axis; and that it is
  // none at all, and that this is the first of the threads that hold it.
  std::string exists(int axis);
  std::string is_owner();

  template <class... Parts>
  void line(const Parts&... parts) {
    const std::string text = concat(parts...);
    body_.push_back(text);
    body_by_runs_.push_back(text);
  }
  void declare(std::string text) { before_.push_back(std::move(text)); }  // before the loop
  void line_if(const std::string& condition, const std::string& text);
  // In odd iterations, the u32 of this 16-bit element and the one before. `define` is as for `assign`.
  std::string pair(ir::Value tile, bool define = false);
  std::string pair_of(DType dtype, const std::string& element);
  // With `define`, the tile's op is computed here; otherwise the tile is read wherever it lives.
  void assign(const Registers& to, ir::Value tile, bool define = false);
  void assign(const Registers& to, const std::string& element);

  // Gathers a fragment's pairs, and gives each four to stmatrix.
  void store_matrices(std::string_view instruction, const std::string& address, const std::string& pair);

  // Writes or adds the current element of a tile access.
  void store(const ir::Op& store);

  // Adds the loop to the emitter's open statement: twice, if it has accesses that may be able to move whole runs.
  void close() { close(0, layout_.size()); }
  void close(int first, int end);

 private:
  struct Position {
    std::string narrow, wide;  // for tests, and for addresses
  };

  bool is_inlined(ir::Value value) const;
  std::string unpack_bit(const ir::Op& op);
  std::string wide_position(int axis);
  std::string look_up_page(const Window& window, int side);
  std::string load(const ir::Op& load);
  std::string read_stage(const ir::Op& load);
  Position traded_position(int axis, const std::string& move, int back);
  void store_traded_rows(const ir::Op& store, const Window& window, const std::string& value);
  void add_traded_pairs(const ir::Op& add, const Window& window, const std::string& value);
  void write_loop(low::Lines body, int first, int end);

  Emitter& emitter_;
  RegisterLayout layout_;
  std::array<std::string, 2> slots_, positions_;  // their declarations, once they are used
  low::Lines before_, body_;
  low::Lines body_by_runs_, conditions_;  // the former runs in place of `body_` if all the latter hold
  std::map<ir::Value, std::string> computed_;
};

}  // namespace zellige::cuda
