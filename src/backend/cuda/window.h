// The part of an array that a tile access touches.
#pragma once

#include <array>
#include <string>

#include "backend/cuda/access.h"
#include "backend/cuda/emitter.h"

namespace zellige::cuda {

class Window {
 public:
  // Adds its declarations to the open statement.
  Window(Emitter& emitter, const ir::Op& access);

  const std::string& name() const { return name_; }
  // Through pages, these two need the `page` of the element's line.
  std::string is_live(const std::string& row, const std::string& col, const std::string& page = "") const;
  std::string address(const std::string& row, const std::string& col, const std::string& page = "") const;
  // For a line along the paged side: a lookup of its page, which gives -1 if the line is dead; and its slot there.
  std::string page(const std::string& line) const;
  std::string slot(const std::string& line) const;
  // The name of the Span of live positions along a side; empty if it has one position, which is always live.
  const std::string& span(int side) const { return spans_[side]; }
  // That the indices along the other axes lie in the array, unless the spans say so.
  const std::string& inside() const { return inside_; }
  // That every element of the tile is live.
  std::string is_whole() const;
  // That each run of `run` columns is aligned, and is live either wholly or not at all.
  std::string has_whole_runs(int run) const;

 private:
  void open_table();
  int64_t page_size() const;

  Emitter& emitter_;
  const ir::Op& op_;
  const Access access_;
  std::string name_;
  std::string inside_;
  std::array<std::string, 2> spans_;  // none for a side of size 1 that is always live
};

// How many leading rows or columns an access calls valid, as a u32.
std::string valid_count(Emitter& emitter, const ir::Op& access, int axis);
// The origin along one of the array's axes, as an i32.
std::string coordinate(Emitter& emitter, const ir::Op& access, int array_axis);

}  // namespace zellige::cuda
