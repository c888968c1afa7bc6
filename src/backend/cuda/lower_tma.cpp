// Tiles moved by TMA. It clips a box only at the array's end, so an access whose valid extent ends sooner takes a
// slower path at run time: a load's tail is cleared after it lands, and a store goes element by element.
#include <algorithm>

#include "backend/cuda/elements.h"
#include "backend/cuda/lower.h"

namespace zellige::cuda {

using ir::Op;
using ir::OpKind;
using ir::Value;
using Kind = low::Statement::Kind;

namespace {

constexpr int kNoSwizzle = 16;   // panels of one chunk, which no pattern moves
constexpr int kBoxesAtOnce = 8;  // whose pages the producer holds in registers

// An access as boxes of one panel by some lines.
class Boxes {
 public:
  Boxes(Emitter& emitter, const Op& access, const SharedLayout& shared, int lines)
      : emitter_(emitter), op_(access), access_(access) {
    map_ = {{access_.axes[shared.inner]}, {shared.panel_elements()}, std::max(shared.swizzle, kNoSwizzle)};
    if (access_.axes[shared.outer()] != ir::kNoAxis) {
      map_.axes.push_back(access_.axes[shared.outer()]);
      map_.box.push_back(lines);
    }
    for (int axis = emitter.facts.type(access_.array).rank() - 1; axis >= 0; --axis) {
      if (axis == access_.axes[0] || axis == access_.axes[1]) continue;
      map_.axes.push_back(axis);
      map_.box.push_back(1);
    }
  }

  // The tensor map and the coordinates of the box at a position in the tile. Through pages, `outer` is a slot of
  // `page`.
  std::string at(const std::string& inner, const std::string& outer, const std::string& page = "") const {
    std::string text = emitter_.tensor_map(access_.array, map_);
    for (int i = 0; i < map_.axes.size(); ++i) {
      if (access_.is_looked_up(map_.axes[i])) {
        text += ", " + (i == 1 ? outer : page);
        continue;
      }
      const std::string origin = coordinate(emitter_, op_, map_.axes[i]);
      const std::string shift = i == 0 ? inner : i == 1 ? outer : "0";
      text += ", " + (shift == "0" ? origin : concat("op_add<i32>(", origin, ", ", shift, ")"));
    }
    return text;
  }

  // Whether the array has elements past the valid ones within `reach` of the origin; empty if it never has. The
  // paged side does not count.
  std::string overhang(const Extents& reach) const {
    std::vector<std::string> conditions;
    for (int side = 0; side < 2; ++side) {
      if (access_.is_paged(side)) continue;
      const auto valid = emitter_.facts.constant(access_.valid[side]);
      const int64_t least = std::clamp<int64_t>(valid.value_or(0), 0, emitter_.facts.domain(op_)[side]);
      if (least == reach[side]) continue;
      if (access_.axes[side] == ir::kNoAxis) {
        conditions.push_back(valid_count(emitter_, op_, side) + " == 0");
        continue;
      }
      const int64_t size = emitter_.facts.type(access_.array).shape[access_.axes[side]];
      const bool from_start = emitter_.facts.constant(access_.origin[access_.axes[side]]) == 0;
      if (from_start && size != ir::kDynamic && size <= least) continue;
      conditions.push_back(concat("overhangs(", coordinate(emitter_, op_, access_.axes[side]), ", ",
                                  valid_count(emitter_, op_, side), ", ",
                                  emitter_.size(access_.array, access_.axes[side]), ", ", reach[side], ")"));
    }
    return join(conditions, " || ");
  }

 private:
  Emitter& emitter_;
  const Op& op_;
  const Access access_;
  TensorMapLayout map_;
};

// Stores take no negative coordinates, and clip a row only at a multiple of 16 bytes.
std::string can_store_boxes(Emitter& emitter, const Op& store, const Boxes& boxes, const RegisterLayout& layout) {
  const ir::Type& array = emitter.facts.type(store.operands[0]);
  const std::string overhang = boxes.overhang({layout.covered(0), layout.covered(1)});
  std::vector<std::string> conditions = {overhang.empty() ? "" : concat("!(", overhang, ")")};
  for (int axis = 0; axis < array.rank(); ++axis) {
    const std::string origin = coordinate(emitter, store, axis);
    if (origin != "0")
      conditions.push_back(concat("inside(", origin, ", ", emitter.size(store.operands[0], axis), ")"));
  }
  conditions.push_back(
      concat(emitter.size(store.operands[0], array.unit_axis), " % ", 16 / bytes_of(array.dtype), " == 0"));
  return join(conditions, " && ");
}

// The part of each warpgroup's fragment that one use of the staging buffer takes: 64 rows, and some columns.
struct Round {
  int block = 0;
  int first_col = 0;
  SharedLayout staging;
};

void write_staging(Emitter& emitter, const Op& store, const Round& round) {
  const RegisterLayout layout = emitter.layout(store);
  const RegisterLayout alone({true, {1, 1}}, layout.extents());
  ElementLoop loop(emitter, layout);
  const Value tile = ir::TileAccess(store).tile;
  const int first = (round.block * layout.group_width() + round.first_col) / 2;
  const std::string row = "i / 2 % 2 * 8", col = concat("(i - ", first, ") / 4 * 8");
  if (round.staging.inner == 1 && round.staging.dtype != DType::F32) {
    const std::string offset =
        matrices_offset(emitter, round.staging, alone, "0", concat("(i - ", first, ") / 8 * 16"));
    loop.store_matrices("store_matrices", "staging + " + offset, loop.pair(tile));
  } else if (round.staging.inner == 1 && round.staging.swizzle == 128) {
    // Under the swizzle, the pairs of two adjacent rows lie in the same banks. So of each 32 columns, odd rows write
    // the second half first.
    const std::string offset = pair_offset(emitter, round.staging, alone, "j / 2 % 2 * 8",
                                           concat("(i - 15 + j - ", first, ") / 4 * 8"), " + thread / 4 % 2 * 16");
    loop.declare("f32 held[16];");
    loop.line("held[(i - ", first, ") % 16] = ", loop.element(tile), ";");
    loop.line("if ((i - ", first, ") % 16 != 15) continue;");
    loop.line("#pragma unroll");
    loop.line("for (u32 j = 0; j < 16; j += 2) store_shared(staging + ", offset,
              ", thread & 4 ? Vector<f32, 2>{{held[j ^ 8], held[j ^ 9]}} : Vector<f32, 2>{{held[j], held[j + 1]}});");
  } else if (round.staging.inner == 1) {
    const std::string pair = loop.pair(tile);
    loop.line_if("i % 2", concat("store_shared(staging + ", pair_offset(emitter, round.staging, alone, row, col), ", ",
                                 pair, ");"));
  } else if (round.staging.dtype == DType::F32) {
    const std::string element = loop.element(tile);
    const std::string offset =
        round.staging.offset(concat(alone.start(0), " + ", row), concat(alone.start(1), " + i % 2 + ", col));
    loop.line("store_shared(staging + ", offset, ", ", element, ");");
  } else {
    // Eight elements of each thread make four 8 x 8 matrices, and each lane names the place of one column of one.
    const std::string corner = emitter.thread_constant(
        "corner",
        round.staging.offset("thread / 32 % 4 * 16 + thread / 8 % 2 * 8", "thread / 16 % 2 * 8 + thread % 8"));
    const std::string address = concat("staging + ", corner, " + (i - ", first, ") / 8 * ", 16 * round.staging.swizzle);
    loop.store_matrices("store_matrices_transposed", address, loop.pair(tile));
  }
  loop.close(first, first + round.staging.room[1] / 2);
  emitter.finish(emitter.facts.describe(store));
}

std::string plus(const std::string& index, int scale, int constant) {
  if (index == "0") return concat(constant);
  return concat(index, " * ", scale, constant ? concat(" + ", constant) : "");
}

void send_staging(Emitter& emitter, const Op& store, const Round& round) {
  const RegisterLayout layout = emitter.layout(store);
  const SharedLayout& staging = round.staging;
  const Boxes boxes(emitter, store, staging, staging.room[staging.outer()]);
  const auto row = [&](int more) {
    return plus(layout.group_index(0), kWgmmaRows, round.block * kWgmmaRows * layout.distribution().split[0] + more);
  };
  const auto col = [&](int more) { return plus(layout.group_index(1), layout.group_width(), round.first_col + more); };
  emitter.line("if (", can_store_boxes(emitter, store, boxes, layout), ") {");
  emitter.line("if (warp % 4 == 0 && elect_one()) {");
  for (int panel = 0; panel * staging.panel_elements() < staging.room[staging.inner]; ++panel) {
    const int along = panel * staging.panel_elements();
    emitter.line(store.kind == OpKind::Store ? "tma_store(" : "tma_add(",
                 staging.inner == 1 ? boxes.at(col(along), row(0)) : boxes.at(row(along), col(0)), ", staging + ",
                 panel * staging.panel_bytes(), ");");
  }
  emitter.line("bulk_commit();");
  emitter.line("}");
  emitter.line("} else {");
  const Window window(emitter, store);
  open_box_loop(emitter, "unhoisted(thread) % 128", kWarpgroup, staging.room, staging.inner);
  emitter.line("const u32 tile_row = ", row(0), " + row, tile_col = ", col(0), " + col;");
  const std::string element =
      concat("load_shared<", type_name(staging.dtype), ">(staging + ", staging.offset("row", "col"), ")");
  emitter.line(
      emitter.write(store, window.address("tile_row", "tile_col"), element, window.is_live("tile_row", "tile_col")));
  emitter.line("}");
  emitter.line("}");
  emitter.effects() = {};  // a store is staged only if nothing needs to be ordered with it
  emitter.finish("", Kind::StartStore);
}

// The producer's side of one ring load.
class Fill {
 public:
  Fill(Emitter& emitter, const Op& load)
      : emitter_(emitter),
        load_(load),
        buffer_(emitter.buffer(load.result())),
        name_(emitter.kernel.buffers[buffer_].name),
        shared_(emitter.kernel.buffers[buffer_].layout),
        reach_(zero_padded(emitter.facts.domain(load))),
        panels_(ceil_div(reach_[shared_.inner], shared_.panel_elements())) {}

  void from_rectangle() {
    const int all = reach_[shared_.outer()], lines = box_lines(all);
    const Boxes boxes(emitter_, load_, shared_, lines);
    const std::string tail = boxes.overhang(reach_), barrier = choose_barrier(tail);
    emitter_.line("if (lane == 0) {");  // elect_one would cost registers, which a producer with 24 cannot spare
    emitter_.line(expect(barrier, round_up(all, lines)));
    for (int panel = 0; panel < panels_; ++panel) {
      for (int line = 0; line < all; line += lines)
        issue(panel, line, boxes.at(concat(panel * shared_.panel_elements()), concat(line)), barrier);
    }
    emitter_.line("}");
    finish(tail.empty() ? "" : clear(name_, all, valid_count(emitter_, load_, shared_.outer())));
  }

  // Each lane looks up one box's page, but one issues them all: TMA reads uniform registers, so ptxas would take
  // the lanes in turn, with a loop. A dead box gets page -1, for which TMA writes zeros and reads nothing, so only the
  // box in which the valid lines end can have a tail.
  void from_pages() {
    const int all = reach_[shared_.outer()], lines = paged_box_lines(emitter_.facts, load_);
    const Window window(emitter_, load_);
    const std::string page = name_ + "_page";
    emitter_.line("const i32 ", page, " = ", window.page(concat("lane * ", lines)), ";");
    emitter_.finish("the lookup runs while the stage is still in use");

    const Boxes boxes(emitter_, load_, shared_, lines);
    const std::string valid = valid_count(emitter_, load_, shared_.outer()), across = boxes.overhang(reach_);
    const std::string barrier = choose_barrier(join({concat(valid, " % ", lines, " != 0"), across}, " || "));
    for (int line = 0; line < all; line += kBoxesAtOnce * lines) {
      const int end = std::min(line + kBoxesAtOnce * lines, all);
      for (int at = line; at < end; at += lines)
        emitter_.line("const i32 ", page, at, " = shuffle(", page, ", ", at / lines, ");");
      emitter_.line("if (elect_one()) {");
      if (line == 0) emitter_.line(expect(barrier, all));
      for (int at = line; at < end; at += lines) {
        for (int panel = 0; panel < panels_; ++panel)
          issue(panel, at,
                boxes.at(concat(panel * shared_.panel_elements()), window.slot(concat(at)), concat(page, at)), barrier);
      }
      emitter_.line("}");
    }
    const std::string last_box = concat(name_, " + ", valid, " / ", lines, " * ", lines * shared_.swizzle);
    finish(across.empty() ? clear(last_box, lines, concat(valid, " % ", lines)) : clear(name_, all, valid));
  }

 private:
  // A tile with a tail lands on the producer's own barrier.
  std::string choose_barrier(const std::string& has_tail) {
    if (has_tail.empty()) return name_ + "_full";
    emitter_.line("const bool ", name_, "_has_tail = ", has_tail, ";");
    emitter_.line("const u32 ", name_, "_barrier = ", name_, "_has_tail ? landed : ", name_, "_full;");
    return name_ + "_barrier";
  }

  void issue(int panel, int line, const std::string& box, const std::string& barrier) {
    emitter_.line("tma_load(", name_, " + ", panel * shared_.panel_bytes() + line * shared_.swizzle, ", ", box, ", ",
                  barrier, ");");
  }

  std::string expect(const std::string& barrier, int lines) const {
    return concat("mbarrier_arrive_expect(", barrier, ", ", panels_ * lines * shared_.panel_width(), ");");
  }

  // Of `lines` lines from `start` on, all but the valid part of the first `kept`.
  std::string clear(const std::string& start, int lines, const std::string& kept) const {
    return concat("clear_tail<", type_name(shared_.dtype), ", ", std::max(shared_.swizzle, kNoSwizzle), ", ",
                  shared_.swizzle ? shared_.panel_bytes() : kNoSwizzle, ", ", lines, ", ", reach_[shared_.inner], ">(",
                  start, ", ", kept, ", ", valid_count(emitter_, load_, shared_.inner), ", lane);");
  }

  void finish(const std::string& clearing) {
    if (!clearing.empty()) {
      emitter_.line("if (", name_, "_has_tail) {");
      emitter_.line("mbarrier_wait(landed, tails++ % 2);");
      emitter_.line(clearing);
      emitter_.line("fence_proxy_async();");
      emitter_.line("sync_warp();");
      emitter_.line("if (lane == 0) mbarrier_arrive(", name_, "_full);");
      emitter_.line("}");
    }
    emitter_.finish(emitter_.facts.describe(load_), Kind::Fill).buffer = buffer_;
  }

  Emitter& emitter_;
  const Op& load_;
  int buffer_;
  std::string name_;
  SharedLayout shared_;
  Extents reach_;
  int panels_;
};

}  // namespace

void lower_fill(Emitter& emitter, const Op& load) {
  Fill fill(emitter, load);
  load.kind == OpKind::LoadPages ? fill.from_pages() : fill.from_rectangle();
}

void lower_staged_store(Emitter& emitter, const Op& store) {
  const RegisterLayout layout = emitter.layout(store);
  const DType dtype = emitter.facts.type(store.operands[0]).dtype;
  const int width = layout.group_width(), most = emitter.budget.staging_bytes / (kWgmmaRows * bytes_of(dtype));
  const int inner = store.attributes.col_axis == emitter.facts.type(store.operands[0]).unit_axis ? 1 : 0;
  for (int block = 0; block < layout.slots(0) / 2; ++block) {
    for (int col = 0; col < width; col += most) {
      const Extents room = {kWgmmaRows, std::min(most, width - col)};
      const Round round{block, col, {dtype, room, inner, swizzle_dividing(room[inner] * bytes_of(dtype))}};
      emitter.kernel.staging_bytes = std::max(emitter.kernel.staging_bytes, round.staging.bytes());
      emitter.add(Kind::AwaitStores);
      emitter.add(Kind::GroupBarrier);
      write_staging(emitter, store, round);
      emitter.add(Kind::ProxyFence);
      emitter.add(Kind::GroupBarrier);
      send_staging(emitter, store, round);
    }
  }
}

}  // namespace zellige::cuda
