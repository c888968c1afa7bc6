#include "backend/cuda/copies.h"

#include "backend/cuda/lower.h"

namespace zellige::cuda {
namespace {

constexpr int kChunkBytes = 16;

}  // namespace

TileCopy::TileCopy(Emitter& emitter, const ir::Op& load)
    : emitter_(emitter),
      load_(load),
      shared_(*emitter.placement.home(load.result()).shared),
      pages_(load.kind == ir::OpKind::LoadPages ? emitter.name(load.result()) + "_pages" : ""),
      chunk_(kChunkBytes / bytes_of(shared_.dtype)),
      lines_(zero_padded(emitter.facts.domain(load))[shared_.outer()]),
      length_(zero_padded(emitter.facts.domain(load))[shared_.inner]),
      lanes_(shared_.swizzle ? shared_.swizzle / kChunkBytes : emitter.placement.threads),
      lines_of_pass_(emitter.placement.threads / lanes_),
      passes_(ceil_div(lines_, lines_of_pass_)) {}

void TileCopy::declare_pages() const {
  if (!pages_.empty()) emitter_.line("i32 ", pages_, "[", lookups(), "];");
}

void TileCopy::look_up_pages() const {
  if (pages_.empty()) return;
  const Window window(emitter_, load_);
  const std::string first =
      emitter_.thread_constant("line", concat("warp * ", lines_of_warp(), " + thread % ", lines_of_warp(),
                                              " + thread % 32 / ", lines_of_warp(), " * ", lines_of_pass_));
  for (int i = 0; i < lookups(); ++i)
    emitter_.line(pages_, "[", i, "] = ", window.page(concat(first, " + ", i * emitter_.placement.threads)), ";");
}

// The origin is a multiple of 16 bytes, so only the end of the live part can fall within a chunk.
void TileCopy::issue(const std::string& to) const {
  const Window window(emitter_, load_);
  emitter_.line("if (", window.span(shared_.inner), ".count % ", chunk_, " == 0) {");
  issue_passes(to, window, true);
  emitter_.line("} else {");
  issue_passes(to, window, false);
  emitter_.line("}");
}

void TileCopy::issue_passes(const std::string& to, const Window& window, bool whole_chunks) const {
  const std::string line = shared_.swizzle ? emitter_.thread_constant("line", concat("thread / ", lanes_)) : "0";
  const std::string along = emitter_.thread_constant("along", concat("thread % ", lanes_, " * ", chunk_));
  const auto address = [&](const std::string& of_line, const std::string& page) {
    return shared_.inner == 1 ? window.address(of_line, along, page) : window.address(along, of_line, page);
  };
  const std::string corner = emitter_.thread_constant(
      "corner", shared_.inner == 1 ? shared_.offset(line, along) : shared_.offset(along, line));
  const int stride = lanes_ * chunk_, panels = ceil_div(length_, stride);

  if (pages_.empty()) emitter_.line("auto from = ", address(line, ""), ";");
  emitter_.line("#pragma unroll");
  emitter_.line("for (u32 pass = 0; pass < ", passes_, "; ++pass) {");
  emitter_.line("const u32 line = ", line, " + pass * ", lines_of_pass_, ";");
  const std::string& lines = window.span(shared_.outer());
  std::string live = lines.empty() ? "true" : concat("within(line, ", lines, ")");
  if (!pages_.empty()) {
    emitter_.line("const i32 page = shuffle(", pages_, "[pass / ", lanes_, "], pass % ", lanes_, " * ", lines_of_warp(),
                  " + thread % 32 / ", lanes_, ");");
    emitter_.line("const auto from = ", address("line", "page"), ";");
    live = "page >= 0";
  }
  live = join({window.inside(), live}, " && ");
  emitter_.line("#pragma unroll");
  emitter_.line("for (u32 panel = 0; panel < ", panels, "; ++panel) {");
  emitter_.line("const u32 along = ", along, " + panel * ", stride, ";");
  const std::string exists = join(
      {lines_ % lines_of_pass_ ? concat("line < ", lines_) : "", length_ % stride ? concat("along < ", length_) : ""},
      " && ");
  const std::string& span = window.span(shared_.inner);
  emitter_.line(exists.empty() ? "" : concat("if (", exists, ") "), whole_chunks ? "copy_async(" : "copy_async_bytes(",
                to, " + ", corner, " + (pass * ", lines_of_pass_ * shared_.swizzle, " + panel * ",
                shared_.swizzle ? shared_.panel_bytes() : lanes_ * kChunkBytes, "), moved(from, panel * ", stride,
                "), ",
                whole_chunks ? concat(live, " && within(along, ", span, ")")
                             : concat(live, " ? live_bytes<", type_name(shared_.dtype), ">(along, ", span, ") : 0"),
                ");");
  emitter_.line("}");
  if (pages_.empty() && passes_ > 1) {
    const Access access(load_);
    emitter_.line("from = moved(from, ",
                  emitter_.steps(access.array, access.axes[shared_.outer()], concat(lines_of_pass_)), ");");
  }
  emitter_.line("}");
}

void lower_copy(Emitter& emitter, const ir::Op& load) {
  const int buffer = emitter.new_buffer(load.result());
  emitter.add(low::Statement::Kind::Allocate, buffer);
  const TileCopy copy(emitter, load);
  copy.declare_pages();
  copy.look_up_pages();
  copy.issue(emitter.kernel.buffers[buffer].name);
  emitter.line("copy_commit();");
  emitter.effects().buffers.writes.insert(buffer);
  low::Statement& start = emitter.finish(emitter.facts.describe(load), low::Statement::Kind::StartCopies);
  start.buffer = buffer;
  start.count = 1;
}

}  // namespace zellige::cuda
