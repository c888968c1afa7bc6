// Tiles on their way between global memory, shared memory and registers, moved by the threads that compute.
#include <bit>

#include "backend/cuda/elements.h"
#include "backend/cuda/lower.h"

namespace zellige::cuda {

using ir::Op;
using ir::Value;
using Kind = low::Statement::Kind;

namespace {

constexpr int kLoadsInFlight = 8;
constexpr int kRunsInFlight = 4;

Extents written_extents(const Emitter& emitter, Value tile) {
  const Extents extents = emitter.facts.extents(tile);
  return emitter.placement.home(tile).shared->swizzle ? zero_padded(extents) : extents;
}

int allocate(Emitter& emitter, Value tile) {
  const int buffer = emitter.new_buffer(tile);
  emitter.add(Kind::Allocate, buffer);
  emitter.effects().buffers.writes.insert(buffer);
  return buffer;
}

void publish(Emitter& emitter, int buffer, std::string summary) {
  emitter.finish(std::move(summary));
  if (emitter.kernel.buffers[buffer].layout.swizzle && !emitter.placement.mma) emitter.add(Kind::ProxyFence);
}

// Only a swizzled buffer keeps runs aligned.
void copy_runs(Emitter& emitter, const Op& load, const Window& window, int buffer, int run) {
  const auto [rows, cols] = written_extents(emitter, load.result());
  const std::string col = concat("col * ", run);
  open_box_loop(emitter, "thread", emitter.placement.threads, {rows, cols / run}, 1, kRunsInFlight);
  emitter.line("const auto run = ",
               emitter.read(load.operands[0], concat("as_run<", run, ">(", window.address("row", col), ")"),
                            window.is_live("row", col)),
               ";");
  if (emitter.kernel.buffers[buffer].layout.swizzle) {
    emitter.line("store_shared(", emitter.address(buffer, "row", col), ", run);");
  } else {
    emitter.line("#pragma unroll");
    emitter.line("for (u32 j = 0; j < ", run, "; ++j) store_shared(", emitter.address(buffer, "row", col + " + j"),
                 ", run.at[j]);");
  }
  emitter.line("}");
}

void load_into_shared(Emitter& emitter, const Op& load) {
  const int buffer = allocate(emitter, load.result());
  const Window window(emitter, load);
  const int unit_axis = emitter.facts.type(load.operands[0]).unit_axis;
  const int inner = unit_axis != ir::kNoAxis && load.attributes.row_axis == unit_axis ? 0 : 1;
  const int run = emitter.placement.run(load);
  if (run > 1) {
    emitter.line("if (", window.has_whole_runs(run), ") {");
    copy_runs(emitter, load, window, buffer, run);
    emitter.line("} else {");
  }
  open_box_loop(emitter, "thread", emitter.placement.threads, written_extents(emitter, load.result()), inner,
                kLoadsInFlight);
  emitter.line("store_shared(", emitter.address(buffer, "row", "col"), ", ",
               emitter.read(load.operands[0], window.address("row", "col"), window.is_live("row", "col")), ");");
  emitter.line("}");
  if (run > 1) emitter.line("}");
  publish(emitter, buffer, emitter.facts.describe(load));
}

void read_transposed(Emitter& emitter, const Op& op, int buffer) {
  ElementLoop loop(emitter, emitter.layout(op.result()));
  const Registers& result = emitter.declare(op.result());
  const std::string row = loop.clamped_position(1), col = loop.clamped_position(0);
  loop.assign(result, emitter.read_buffer(buffer, row, col));
  loop.close();
  emitter.finish(emitter.facts.describe(op));
}

// Each band of the operand's rows gives its value to all of the result's columns from there on; later bands correct it.
void transpose_in_bands(Emitter& emitter, const Op& transpose) {
  const Value from = transpose.operands[0], to = transpose.result();
  const DType dtype = emitter.facts.type(from).dtype;
  const auto [rows, cols] = emitter.facts.extents(from);
  const int band = std::max(kMaxTransposeBytes / (cols * bytes_of(dtype)), 1);
  const Registers& result = emitter.declare(to);
  emitter.finish();
  for (int first = 0; first < rows; first += band) {
    const int height = std::min(band, rows - first);
    const int buffer = emitter.new_buffer(emitter.fresh_name("band"), {dtype, {height, cols}});
    emitter.add(Kind::Allocate, buffer);
    ElementLoop write(emitter, emitter.layout(from));
    const std::string row = concat(write.position(0), " - ", first, "u"), element = write.element(from);
    write.line_if(join({write.is_owner(), concat(row, " < ", height)}, " && "),
                  concat("store_shared(", emitter.address(buffer, row, write.position(1)), ", ", element, ");"));
    write.close();
    emitter.effects().buffers.writes.insert(buffer);
    emitter.finish(concat("the rows of %", emitter.facts.number(from), " from ", first));

    ElementLoop read(emitter, emitter.layout(to));
    const std::string line = concat("op_min(", read.position(1), " - ", first, "u, ", height - 1, "u)");
    const std::string before = first ? concat(read.position(1), " < ", first, " ? ", read.element(to), " : ") : "";
    read.assign(result, before + emitter.read_buffer(buffer, line, read.clamped_position(0)));
    read.close();
    emitter.finish(emitter.facts.describe(transpose));
  }
}

// A stage keeps neighbours together, and aligned.
void read_pairs(Emitter& emitter, const Op& load, int buffer) {
  const RegisterLayout layout = emitter.layout(load.result());
  ElementLoop loop(emitter, layout);
  const Registers& result = emitter.declare(load.result());
  // With the thread's start apart, all of a vector's reads share one register for their address.
  const std::string address =
      emitter.kernel.buffers[buffer].layout.swizzle
          ? emitter.address(buffer, loop.clamped_position(0), loop.position(1))
          : concat(emitter.address(buffer, "0", emitter.thread_constant("first", layout.start(1))), " + (",
                   layout.offset(1, loop.slot(1)), ") * 4");
  loop.line("if (i % 2) continue;");
  loop.line("const auto pair = load_shared<Vector<f32, 2>>(", address, ");");
  loop.line(result.name, "[i] = pair.at[0], ", result.name, "[i + 1] = pair.at[1];");
  loop.close();
  emitter.effects().buffers.reads.insert(buffer);
  emitter.effects().variables.writes.insert(result.variable);
  emitter.finish(emitter.facts.describe(load));
}

void load_into_registers(Emitter& emitter, const Op& load) {
  ElementLoop loop(emitter, emitter.layout(load.result()));
  loop.assign(emitter.declare(load.result()), load.result(), true);
  loop.close();
  emitter.finish(emitter.facts.describe(load));
}

void take_from_ring(Emitter& emitter, const Op& load) {
  if (emitter.placement.has_producer()) {
    low::Buffer& stage = emitter.kernel.buffers[emitter.new_buffer(load.result())];
    stage.array = load.operands[0];
    stage.in_loop = emitter.facts.in_loop(load);
  }
  if (emitter.placement.has_producer() || emitter.placement.pipelined_loads.contains(&load)) {
    emitter.finish(emitter.facts.describe(load), Kind::Take).buffer = emitter.buffer(load.result());
  } else {
    lower_copy(emitter, load);
  }
  const int buffer = emitter.buffer(load.result());
  const Home& home = emitter.placement.home(load.result());
  if (home.kind != Home::Kind::Registers) return;
  const RegisterLayout layout = emitter.layout(load.result());
  const bool in_pairs = layout.distribution().fragment && layout.has_pairs() && layout.covered(1) == layout.extent(1) &&
                        home.shared->inner == 1;
  if (in_pairs && home.shared->dtype == DType::F32) return read_pairs(emitter, load, buffer);
  load_into_registers(emitter, load);
}

// The offset of the element that lies `row` and `col` past a place of the thread's own.
std::string offset_from(Emitter& emitter, const SharedLayout& shared, const RegisterLayout& layout,
                        const std::array<std::string, 2>& first, const std::string& row, const std::string& col) {
  const bool carries = layout.distribution().split[1] > 1 && !std::has_single_bit<unsigned>(layout.group_width());
  if (carries) return shared.offset(concat(first[0], " + ", row), concat(first[1], " + ", col));
  const std::string place = emitter.fresh_name("place");
  emitter.line("const u32 ", place, " = unhoisted(",
               emitter.thread_constant("corner", shared.offset(first[0], first[1])), ");");
  return concat("swizzled_from<", shared.swizzle, ", ", shared.panel_bytes(), ">(", place, ", ", row, ", (", col,
                ") * ", bytes_of(shared.dtype), ")");
}

}  // namespace

std::string pair_offset(Emitter& emitter, const SharedLayout& shared, const RegisterLayout& layout,
                        const std::string& row, const std::string& col, const std::string& move) {
  return offset_from(emitter, shared, layout, {layout.start(0), layout.start(1) + move}, row, col);
}

std::string matrices_offset(Emitter& emitter, const SharedLayout& shared, const RegisterLayout& layout,
                            const std::string& row, const std::string& col) {
  const std::array first = {layout.start(0) + " - thread % 32 / 4 + thread % 16",
                            layout.start(1) + " - thread % 4 * 2 + thread / 16 % 2 * 8"};
  return offset_from(emitter, shared, layout, first, row, col);
}

void open_box_loop(Emitter& emitter, const std::string& thread, int threads, const Extents& box, int inner,
                   int unroll) {
  emitter.line("#pragma unroll ", unroll);
  emitter.line("for (u32 i = ", thread, "; i < ", box[0] * box[1], "; i += ", threads, ") {");
  emitter.line("const u32 row = i ", inner == 1 ? "/ " : "% ", box[inner], ", col = i ", inner == 1 ? "% " : "/ ",
               box[inner], ";");
}

void lower_load(Emitter& emitter, const Op& load) {
  const Value tile = load.result();
  if (emitter.placement.ring_loads.contains(&load)) return take_from_ring(emitter, load);
  const Home::Kind home = emitter.placement.home(tile).kind;
  if (home == Home::Kind::OnlyShared && load.kind == ir::OpKind::Load) return load_into_shared(emitter, load);
  if (home == Home::Kind::Registers) load_into_registers(emitter, load);
  share(emitter, tile);
}

void lower_store(Emitter& emitter, const Op& store) {
  ElementLoop loop(emitter, emitter.layout(store));
  loop.store(store);
  loop.close();
  emitter.finish(emitter.facts.describe(store));
}

void lower_transpose(Emitter& emitter, const Op& transpose) {
  if (emitter.placement.banded_transposes.contains(&transpose)) return transpose_in_bands(emitter, transpose);
  read_transposed(emitter, transpose, emitter.buffer(transpose.operands[0]));
}

void share(Emitter& emitter, Value tile) {
  const Home& home = emitter.placement.home(tile);
  if (!home.shared) return;
  const RegisterLayout layout = emitter.layout(tile);
  ElementLoop loop(emitter, layout);
  const int buffer = allocate(emitter, tile);
  const bool define = home.kind == Home::Kind::OnlyShared;
  const int bits = 8 * bytes_of(home.shared->dtype);
  const bool in_pairs = home.shared->swizzle && layout.distribution().fragment && layout.extent(1) % 2 == 0;
  if (in_pairs && bits == 16 && !emitter.placement.mma && loop.is_owner().empty()) {
    const std::string pair = loop.pair(tile, define);
    const std::string offset = matrices_offset(emitter, *home.shared, layout, layout.offset(0, loop.slot(0)) + " - 8",
                                               layout.offset(1, loop.slot(1)) + " - 9");
    loop.store_matrices("store_matrices", concat(emitter.kernel.buffers[buffer].name, " + ", offset), pair);
  } else if (in_pairs) {
    const std::string pair = loop.pair(tile, define);
    const std::string offset = pair_offset(emitter, *home.shared, layout, layout.offset(0, loop.slot(0)),
                                           layout.offset(1, loop.slot(1)) + " - 1");
    loop.line_if(join({"i % 2", loop.is_owner()}, " && "),
                 concat("store_shared(", emitter.kernel.buffers[buffer].name, " + ", offset, ", ", pair, ");"));
  } else if (const int run = layout.run();
             home.shared->swizzle && bits == 16 && run > 1 && layout.extent(1) % run == 0) {
    const std::string pair = loop.pair(tile, define);
    const std::string address = emitter.address(buffer, loop.position(0), concat(loop.position(1), " - ", run - 1));
    loop.declare(concat("Vector<u32, ", run / 2, "> pairs;"));
    loop.line_if("i % 2", concat("pairs.at[i % ", run, " / 2] = ", pair, ";"));
    loop.line_if(join({concat("i % ", run, " == ", run - 1), loop.is_owner()}, " && "),
                 concat("store_shared(", address, ", pairs);"));
  } else {
    const std::string row = loop.position(0), col = loop.position(1);
    const std::string element = define ? loop.compute(tile) : loop.element(tile);
    loop.line_if(loop.is_owner(), concat("store_shared(", emitter.address(buffer, row, col), ", ", element, ");"));
  }
  loop.close();
  if (const Extents padded = written_extents(emitter, tile); padded != layout.extents()) {
    open_box_loop(emitter, "thread", emitter.placement.threads, padded, 1);
    emitter.line("if (row >= ", layout.extent(0), " || col >= ", layout.extent(1), ") store_shared(",
                 emitter.address(buffer, "row", "col"), ", u", bits, "(0));");
    emitter.line("}");
  }
  publish(emitter, buffer, concat("%", emitter.facts.number(tile), " goes to shared memory"));
}

}  // namespace zellige::cuda
