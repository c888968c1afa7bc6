#include "backend/cuda/layout.h"

#include <algorithm>

#include "support/check.h"

namespace zellige::cuda {
namespace {

std::string times(const std::string& term, int factor) { return factor == 1 ? term : concat(term, " * ", factor); }

std::string grouped(const std::string& term) { return term.find(' ') == term.npos ? term : concat("(", term, ")"); }

int pitch(const SharedLayout& layout) {
  const int word = std::max(bytes_of(layout.dtype), 4);
  const int words = ceil_div(layout.room[layout.inner] * bytes_of(layout.dtype), word);
  return (layout.room[layout.outer()] == 1 ? words : words | 1) * word;
}

}  // namespace

std::string describe(const Distribution& distribution) {
  const auto [down, across] = distribution.split;
  if (!distribution.fragment) return concat("plain layout, ", down, " x ", across, " threads");
  if (across == 1) return "fragment split by rows";
  return down == 1 ? "fragment split by columns" : "fragment split by rows and columns";
}

RegisterLayout RegisterLayout::reduced(int axis) const {
  RegisterLayout vector = *this;
  vector.extents_[axis] = 1;
  return vector;
}

int RegisterLayout::group_width() const { return round_up(ceil_div(extent(1), distribution_.split[1]), kWgmmaDepth); }

int RegisterLayout::slots(int axis) const {
  if (extent(axis) == 1) return 1;
  if (!distribution_.fragment) return round_up(ceil_div(extent(axis), distribution_.split[axis]), run_along(axis));
  return axis == 0 ? 2 * ceil_div(extent(0), distribution_.group_rows() * distribution_.split[0]) : group_width() / 4;
}

int RegisterLayout::covered(int axis) const {
  if (extent(axis) == 1) return 1;
  const int threads_in_group = axis == 0 ? distribution_.group / 4 : 4;
  return slots(axis) * distribution_.split[axis] * (distribution_.fragment ? threads_in_group : 1);
}

std::string RegisterLayout::slot(int axis, const std::string& element) const {
  if (slots(axis) == 1) return "0";
  if (slots(1 - axis) == 1) return element;
  if (!distribution_.fragment) return concat(element, axis == 0 ? " / " : " % ", slots(1));
  const bool one_block = slots(0) == 2;
  const int block = 2 * slots(1);
  if (axis == 0) return concat(one_block ? "" : concat(element, " / ", block, " * 2 + "), element, " / 2 % 2");
  return concat(element, one_block ? "" : concat(" % ", block), " / 4 * 2 + ", element, " % 2");
}

std::string RegisterLayout::group_index(int axis) const {
  if (distribution_.split[axis] == 1) return "0";
  std::string index = distribution_.is_for_mma() ? "warp" : "group";
  if (distribution_.split[1 - axis] == 1) return index;
  return concat(index, axis == 0 ? " / " : " % ", distribution_.split[1]);
}

std::string RegisterLayout::thread_index(int axis) const {
  if (distribution_.split[1 - axis] == 1) return "thread";
  return concat("thread ", axis == 0 ? "/ " : "% ", distribution_.split[1]);
}

std::string RegisterLayout::start(int axis) const {
  if (!distribution_.fragment) return distribution_.split[axis] == 1 ? "0" : times(thread_index(axis), run_along(axis));
  const std::string_view warp_row = distribution_.is_for_mma() ? "" : "thread / 32 % 4 * 16 + ";
  std::string in_group = axis == 0 ? concat(warp_row, "thread % 32 / 4") : "thread % 4 * 2";
  if (distribution_.split[axis] == 1) return in_group;
  return concat(times(group_index(axis), axis == 0 ? distribution_.group_rows() : group_width()), " + ", in_group);
}

std::string RegisterLayout::offset(int axis, const std::string& slot) const {
  if (slots(axis) == 1) return "0";
  if (const int run = run_along(axis); !distribution_.fragment) {
    const int step = run * distribution_.split[axis];
    return run == 1 ? times(slot, step) : concat(slot, " / ", run, " * ", step, " + ", slot, " % ", run);
  }
  if (axis == 1) return concat(slot, " / 2 * 8 + ", slot, " % 2");
  if (slots(0) == 2) return times(slot, 8);
  return concat(slot, " / 2 * ", distribution_.group_rows() * distribution_.split[0], " + ", slot, " % 2 * 8");
}

bool RegisterLayout::starts_within_word(int axis) const {
  if (distribution_.fragment) return axis == 1 && distribution_.split[1] == 1;
  return 32 % (distribution_.split[axis] * run_along(axis)) == 0;
}

std::vector<int> RegisterLayout::lane_masks(int axis) const {
  const int across = distribution_.fragment ? 4 : distribution_.split[1];
  std::vector<int> masks;
  for (int mask = 1; mask < kWarp; mask *= 2) {
    if ((mask < across) == (axis == 1)) masks.push_back(mask);
  }
  return masks;
}

int RegisterLayout::parts(int axis) const {
  if (distribution_.fragment) return distribution_.split[axis] * (axis == 0 ? distribution_.group / kWarp : 1);
  return distribution_.split[axis] >> lane_masks(axis).size();
}

std::string RegisterLayout::part(int axis) const {
  if (!distribution_.fragment) return concat(thread_index(axis), " / ", 1 << lane_masks(axis).size());
  if (axis == 1 || distribution_.is_for_mma()) return group_index(axis);
  return concat(times(group_index(0), 4), " + thread / 32 % 4");
}

int RegisterLayout::position(int axis, int thread, int slot) const {
  if (extent(axis) == 1) return 0;
  if (const int run = run_along(axis); !distribution_.fragment)
    return (slot / run * distribution_.split[axis] + thread) * run + slot % run;
  if (axis == 1) return thread / 4 * group_width() + thread % 4 * 2 + slot / 2 * 8 + slot % 2;
  return thread / 8 * 16 + thread % 8 + slot / 2 * distribution_.group_rows() * distribution_.split[0] + slot % 2 * 8;
}

std::string RegisterLayout::lane_holding(int axis, const std::string& position) const {
  const std::vector<int> masks = lane_masks(axis);
  const int bits = 2 * masks.back() - masks.front(), run = distribution_.fragment ? 1 + axis : run_along(axis);
  const std::string holder = times(run == 1 ? position : concat(position, " / ", run), masks.front());
  if (bits == kWarp - 1) return concat(holder, " % ", kWarp);
  return concat("(thread & ", kWarp - 1 - bits, ") | (", holder, " & ", bits, ")");
}

std::string RegisterLayout::slot_holding(int axis, const std::string& position) const {
  if (const int run = run_along(axis); !distribution_.fragment) {
    const std::string turn = concat(position, " / ", run * distribution_.split[axis]);
    return run == 1 ? turn : concat(turn, " * ", run, " + ", position, " % ", run);
  }
  if (axis == 1) return concat(position, " % ", group_width(), " / 8 * 2 + ", position, " % 2");
  return concat(position, " / ", distribution_.group_rows() * distribution_.split[0], " * 2 + ", position, " / 8 % 2");
}

std::string RegisterLayout::element(const std::string& row_slot, const std::string& col_slot) const {
  if (slots(0) == 1) return slots(1) == 1 ? "0" : col_slot;
  if (slots(1) == 1) return row_slot;
  if (!distribution_.fragment) return concat(times(row_slot, slots(1)), " + ", col_slot);
  return concat(row_slot, " / 2 * ", 2 * slots(1), " + ", row_slot, " % 2 * 2 + ", col_slot, " / 2 * 4 + ", col_slot,
                " % 2");
}

int SharedLayout::bytes() const {
  return swizzle ? ceil_div(room[inner], panel_elements()) * panel_bytes() : room[outer()] * pitch(*this);
}

std::string SharedLayout::offset(const std::string& row, const std::string& col) const {
  const std::string& line = inner == 1 ? row : col;
  const std::string byte = times(grouped(inner == 1 ? col : row), bytes_of(dtype));
  if (swizzle) return concat("swizzled<", swizzle, ", ", panel_bytes(), ">(", line, ", ", byte, ")");
  return room[outer()] == 1 ? byte : concat(times(grouped(line), pitch(*this)), " + ", byte);
}

Extents zero_padded(Extents extents) {
  for (int& side : extents) side = side == 1 ? 1 : round_up(side, kWgmmaDepth);
  return extents;
}

int swizzle_dividing(int bytes) { return std::min(bytes & -bytes, 128); }

}  // namespace zellige::cuda
