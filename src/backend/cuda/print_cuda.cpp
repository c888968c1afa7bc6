#include <algorithm>

#include "backend/cuda/low.h"
#include "support/check.h"

namespace zellige::cuda::low {
namespace {

using Kind = Statement::Kind;
using Work = Kernel::Work;

constexpr int kMaxCopiesPending = 32;  // the hardware's counter is short, and to wait for more is always safe

// Each thread starts with its share of the 65,536 registers, 168 or 128, and the producer's warpgroup hands most over.
struct RegisterSplit {
  int producer, consumer;
};

// The most registers that the dots of one block name between them.
int dot_registers(const Kernel& kernel, const Block& block) {
  Effects dots;
  int nested = 0, total = 0;
  for (const Statement& statement : block) {
    if (statement.kind == Kind::StartDot) dots.add(statement.effects);
    for (const Block& inner : statement.blocks) nested = std::max(nested, dot_registers(kernel, inner));
  }
  for (const std::set<int>* variables : {&dots.variables.reads, &dots.variables.writes}) {
    for (int variable : *variables) total += kernel.variables[variable].size;
  }
  return std::max(nested, total);
}

RegisterSplit split_registers(const Kernel& kernel) {
  if (kernel.threads == 3 * kWarpgroup) return {32, 160};
  const int needed = dot_registers(kernel, kernel.consumer.body);
  return needed <= 128 ? RegisterSplit{56, 224} : needed <= 208 ? RegisterSplit{40, 232} : RegisterSplit{24, 240};
}

// Two blocks of five warps share a multiprocessor only if a thread takes at most 168 registers, and three at 128.
int blocks_to_fit(const Kernel& kernel) {
  const bool is_light = kernel.has_producer() && dot_registers(kernel, kernel.consumer.body) <= 128;
  return is_light ? kernel.launch.blocks_per_multiprocessor : 1;
}

class Printer {
 public:
  explicit Printer(const Kernel& kernel) : kernel_(kernel) {}

  std::string run() {
    // Told that one block is enough, ptxas spends registers freely. Only products repay that.
    text_ = concat("extern \"C\" __global__ void __launch_bounds__(", kernel_.launch.threads,
                   kernel_.has_dots ? concat(", ", blocks_to_fit(kernel_), ") ") : ") ", kernel_.launch.name, "(");
    for (const std::string& parameter : kernel_.parameters) {
      text_ += concat(&parameter == &kernel_.parameters.front() ? "\n    " : ",\n    ", parameter);
    }
    line(") {");
    line("const u32 thread = thread_index();");
    const bool has_wgmma = !kernel_.products.wgmma.empty();
    if (!has_wgmma) line("assume(thread < ", kernel_.launch.threads, ");  // which settles tests of columns");
    if (kernel_.launch.shared_bytes) line("const u32 shared = shared_base();");
    if (has_wgmma) {
      line("const u32 warp = shuffle(thread / 32, 0), group = warp / 4;  // tells the compiler that they are uniform");
    }
    if (kernel_.products.mma) line("[[maybe_unused]] const u32 warp = thread / 32;");
    if (kernel_.has_producer()) {
      print_roles();
    } else {
      print_consumer();
    }
    line("}");
    return std::move(text_);
  }

 private:
  // Indents by the braces.
  template <class... Parts>
  void line(const Parts&... parts) {
    const std::string text = concat(parts...);
    if (text.starts_with('}')) --depth_;
    text_ += concat(std::string(2 * depth_, ' '), text, "\n");
    if (text.ends_with('{')) ++depth_;
  }

  void lines(const Lines& all) {
    for (const std::string& text : all) line(text);
  }

  void print_roles() {
    const int groups = kernel_.threads / kWarpgroup;
    const RegisterSplit split = split_registers(kernel_);
    print_mbarriers();
    line("if (group == ", groups, ") {");
    if (groups > 1) line("registers_shrink<", split.producer, ">();");
    line("if (warp == ", kernel_.threads / kWarp, ") {");
    print_producer();
    line("}");
    line("} else {");
    if (groups > 1) line("registers_grow<", split.consumer, ">();");
    print_consumer();
    line("}");
  }

  void print_mbarriers() {
    const int warps = kernel_.threads / kWarp;
    const bool published = kernel_.work == Work::Published;
    for (int i = 0; i < kernel_.rings.size(); ++i) {
      const Ring& ring = kernel_.rings[i];
      line("const u32 ring", i, " = shared + ", ring.offset, ", ring", i, "_full = shared + ", ring.barriers, ", ring",
           i, "_empty = ring", i, "_full + ", 8 * ring.stages, ";");
      line("u32 ring", i, "_step = 0;");
    }
    line("const u32 landed = shared + ", kernel_.control + kLanded, ";  // for loads with a tail to clear");
    line("const u32 idle = shared + ", kernel_.control + kIdle, ";  // nothing ever arrives");
    if (published) {
      line("const u32 work = shared + ", kernel_.control + kWork, ", work_full = shared + ",
           kernel_.control + kWorkFull, ", work_empty = shared + ", kernel_.control + kWorkEmpty, ";");
    }
    const auto initialise = [&](const std::string& name, int stages, int64_t fills) {
      line("for (u32 i = 0; i < ", stages, "; ++i) mbarrier_init(", name, "_full + i * 8, ", fills, "), mbarrier_init(",
           name, "_empty + i * 8, ", warps, ");");
    };
    line("if (thread == 0) {");
    for (int i = 0; i < kernel_.rings.size(); ++i) {
      if (kernel_.rings[i].host == kNone)
        initialise(concat("ring", i), kernel_.rings[i].stages, 1 + std::ranges::count(kernel_.rings, i, &Ring::host));
    }
    if (published) initialise("work", 2, 1);
    line("mbarrier_init(landed, 1), mbarrier_init(idle, 1);");
    line("fence_proxy_async();");
    line("}");
    line("sync_block();");
  }

  void print_producer() {
    line("// The producer. One lane issues the loads; the others help with pages and with tails.");
    line("const u32 lane = thread % 32;");
    line("[[maybe_unused]] u32 tails = 0;");
    if (kernel_.work == Work::Strided) return print_work_loop(kernel_.producer);
    line("for (u32 index = block_index(), round = 0;; ++round) {");
    line("mbarrier_wait(work_empty + round % 2 * 8, ~(round / 2) & 1);");
    line("sync_warp();");
    line("if (lane == 0) {");
    line("store_shared(work + round % 2 * 4, index);");
    line("mbarrier_arrive(work_full + round % 2 * 8);");
    line("}");
    line("if (index >= u32(count)) break;");
    print_body(kernel_.producer);
    // One draw follows each index, so the last of them leaves the counter at zero for the next launch.
    line("if (lane == 0) index = block_count() + count_up(drawn, count - 1);");
    line("index = shuffle(index, 0);");
    line("}");
  }

  void print_consumer() {
    lines(kernel_.consumer.constants);
    if (kernel_.launch.workspace_bytes)
      line("u8* const own = workspace + u64(block_index()) * ", kernel_.launch.workspace_bytes, ";");
    if (kernel_.staging_bytes)
      line("const u32 staging = shared + ", kernel_.staging, " + group * ", kernel_.staging_bytes, ";");
    print_work_loop(kernel_.consumer);
    if (kernel_.staging_bytes) print({.kind = Kind::AwaitStores});
  }

  void print_work_loop(const Role& role) {
    switch (kernel_.work) {
      case Work::BlockPerIndex:
        line("const u32 index = block_index();");
        return print_body(role);
      case Work::ThreadPerIndex:
        line("for (u32 index = block_index() + thread * block_count(); index < u32(count); index += ", kernel_.threads,
             " * block_count()) {");
        break;
      case Work::Strided:
        line("for (u32 index = block_index(); index < u32(count); index += block_count()) {");
        break;
      case Work::Published:
        line("for (u32 round = 0;; ++round) {");
        line("mbarrier_wait(work_full + round % 2 * 8, round / 2 & 1);");
        line("const u32 index = shuffle(load_shared<u32>(work + round % 2 * 4), 0);");
        line("sync_warp();");
        line("if (thread % 32 == 0) mbarrier_arrive(work_empty + round % 2 * 8);");
        line("if (index >= u32(count)) break;");
    }
    print_body(role);
    line("}");
  }

  void print_body(const Role& role) {
    line("const i32 ", kernel_.index, " = index;");
    print(role.body);
  }

  void print(const Block& block) {
    // Rings that are each used once, in the same block, keep step. Saying so spares a register for each.
    int leader = kNone;
    for (const Statement& statement : block) {
      const int ring = kernel_.sole_ring(statement);
      if (ring != kNone && leader != kNone) line("ring", ring, "_step = ring", leader, "_step - 1;");
      if (leader == kNone) leader = ring;
      print(statement);
    }
  }

  void print(const Statement& statement) {
    if (!statement.summary.empty()) line("// ", statement.summary);
    switch (statement.kind) {
      case Kind::For:
      case Kind::If:
        return print_nest(statement);
      case Kind::Fill:
      case Kind::Take:
      case Kind::Allocate:
      case Kind::Release:
        print_buffer_step(statement);
        break;
      case Kind::AwaitDots:
        line("wgmma_wait<", statement.count, ">();");
        for (int index : statement.effects.variables.writes) {
          if (kernel_.variables[index].pinnable) line("pin(", kernel_.variables[index].name, ");");
        }
        break;
      case Kind::AwaitCopies:
        return line("copy_wait<", std::min(statement.count, kMaxCopiesPending), ">();");
      case Kind::AwaitStores:
        return line("if (warp % 4 == 0) bulk_wait_read();");
      case Kind::KeepOrder:
        return line("mbarrier_wait(idle, 1);  // returns at once, and keeps the work above under the dots in flight");
      case Kind::ProxyFence:
        return line("fence_proxy_async();");
      case Kind::Barrier:
        return line(kernel_.has_producer() ? concat("barrier_sync(1, ", kernel_.threads, ");") : "sync_block();");
      case Kind::GroupBarrier:
        return line("barrier_sync(2 + group, 128);");
      case Kind::Compute:
      case Kind::StartDot:
      case Kind::StartCopies:
      case Kind::StartStore:
        break;
    }
    lines(statement.code);
  }

  void print_nest(const Statement& statement) {
    if (statement.kind == Kind::For) line("#pragma unroll 1");
    line(statement.code[0], " {");
    print(statement.blocks[0]);
    if (statement.kind == Kind::If && !statement.blocks[1].empty()) {
      line("} else {");
      print(statement.blocks[1]);
    }
    line("}");
  }

  void print_buffer_step(const Statement& statement) {
    const Buffer& buffer = kernel_.buffers[statement.buffer];
    if (statement.kind == Kind::Allocate) {
      const std::string turn =
          buffer.turns_with == kNone ? "" : concat(" + ring", buffer.turns_with, "_step % 2 * ", buffer.layout.bytes());
      line("const u32 ", buffer.name, " = shared + ", buffer.offset, turn, ";");
    }
    if (buffer.ring == kNone) return;
    const bool is_guest = kernel_.rings[buffer.ring].host != kNone;  // its host waits and releases for it
    const int stages = kernel_.rings[buffer.ring].stages;
    const std::string ring = concat("ring", buffer.ring), step = ring + "_step";
    const auto at = [&](const std::string& base, const std::string& when, int bytes) {
      return stages == 1 ? base : concat(base, " + ", when, " % ", stages, " * ", bytes);
    };
    if (statement.kind == Kind::Release) {
      if (is_guest) return;
      line("sync_warp();");
      line("if (thread % 32 == 0", statement.condition.empty() ? "" : " && " + statement.condition,
           ") mbarrier_arrive(", at(ring + "_empty", concat("(", step, " - ", statement.count + 1, ")"), 8), ");");
      return;
    }
    const std::string lap = stages == 1 ? step : concat(step, " / ", stages);
    line("const u32 ", buffer.name, " = ", at(ring, step, kernel_.rings[buffer.ring].stage_bytes), ";");
    if (statement.kind == Kind::Fill) line("const u32 ", buffer.name, "_full = ", at(ring + "_full", step, 8), ";");
    if (statement.kind == Kind::Take && !is_guest) {
      line("mbarrier_wait(", at(ring + "_full", step, 8), ", ", lap, " & 1);");
    } else if (!is_guest) {
      // All lanes wait, or ptxas could not keep the producer's scalars in uniform registers.
      line("mbarrier_wait(", at(ring + "_empty", step, 8), ", ~(", lap, ") & 1);");
      line("sync_warp();");
    }
    line("++", step, ";");
  }

  const Kernel& kernel_;
  std::string text_;
  int depth_ = 0;
};

}  // namespace

std::string print_cuda(const Kernel& kernel) { return Printer(kernel).run(); }

}  // namespace zellige::cuda::low
