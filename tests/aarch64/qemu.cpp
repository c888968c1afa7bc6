// If ZELLIGE_AARCH64_RUNNER names the object file of runner.cpp, a test program generates its code for AArch64, links
// each grid with that runner, and launches it under qemu-user. All else, the interpreter included, stays on the host.
#include <fcntl.h>
#include <llvm-c/Target.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <mutex>

#include "aarch64/launch.h"
#include "backend/cpu/compile.h"
#include "runtime/cpu/other_cpu.h"
#include "support/check.h"
#include "support/system.h"

namespace zellige::test::aarch64 {
namespace {

namespace fs = std::filesystem;

static_assert(cpu::kLocks * sizeof(int32_t) <= 4096, "the runner gives them a page");

void run_program(std::vector<std::string> words, const fs::path& input = "/dev/null",
                 const fs::path& output = "/dev/null") {
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, input.c_str(), O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, output.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0600);
  pid_t child = 0;
  int status = posix_spawnp(&child, pointers[0], &files, nullptr, pointers.data(), environ);
  posix_spawn_file_actions_destroy(&files);
  if (status == 0) waitpid(child, &status, 0);
  if (status != 0) fail<std::runtime_error>(words[0], " failed with status ", status);
}

Region span_of(const ArrayView& array) {
  Region span = {reinterpret_cast<int64_t>(array.data), bytes_of(array.dtype)};
  for (int axis = 0; axis < array.rank; ++axis) {
    const int64_t reach = (array.shape[axis] - 1) * array.strides[axis] * bytes_of(array.dtype);
    span.address += std::min<int64_t>(reach, 0);
    span.bytes += std::abs(reach);
  }
  return span;
}

class EmulatedExecutable final : public runtime::Executable {
 public:
  EmulatedExecutable(ir::Program program, const Target& target, const std::string& object_file)
      : program_(std::move(program)), cpu_(target.has_bfloat16_products() ? "max" : "cortex-a53") {
    std::string folder = fs::temp_directory_path() / "zellige-aarch64-XXXXXX";
    ZL_ASSERT(mkdtemp(folder.data()) != nullptr);
    folder_ = folder;
    std::ofstream(folder_ / "kernel.o", std::ios::binary) << object_file;
  }

  ~EmulatedExecutable() override { fs::remove_all(folder_); }

  void run_grid(int grid, int32_t count, const ir::Frame& frame, const Stream& /*stream*/) const override {
    const std::lock_guard lock(mutex_);
    struct Span : Region {
      int64_t argument;
      bool is_written;
    };
    std::vector<int64_t> arguments;
    std::vector<Span> spans;
    for (const ir::Value value : cpu::parameters_of(*ir::grids(program_)[grid])) {
      const ir::Type& type = program_.type(value);
      if (type.is_array() && frame.array(value).size() > 0)
        spans.push_back({span_of(frame.array(value)), std::ssize(arguments), type.writable});
      runtime::add_argument(arguments, frame, value, type);
    }
    std::ranges::sort(spans, {}, &Span::address);
    std::vector<Span> regions;
    std::vector<Pointer> pointers;
    for (const Span& span : spans) {
      if (regions.empty() || span.address >= regions.back().address + regions.back().bytes) regions.push_back(span);
      Span& last = regions.back();
      last.bytes = std::max(last.bytes, span.address + span.bytes - last.address);
      last.is_written |= span.is_written;
      pointers.push_back({span.argument, std::ssize(regions) - 1});
    }

    std::ofstream request(folder_ / "request", std::ios::binary);
    const auto send = [&]<class T>(const T* data, int64_t items) {
      request.write(reinterpret_cast<const char*>(data), items * sizeof(T));
    };
    const Launch launch = {count, std::ssize(arguments), std::ssize(regions), std::ssize(pointers)};
    send(&launch, 1);
    send(arguments.data(), launch.arguments);
    for (const Region& region : regions) {
      send(&region, 1);
      send(reinterpret_cast<const char*>(region.address), region.bytes);
    }
    send(pointers.data(), launch.pointers);
    request.close();
    run_program({"qemu-aarch64", "-cpu", cpu_, linked(grid)}, folder_ / "request", folder_ / "answer");
    std::ifstream answer(folder_ / "answer", std::ios::binary);
    for (const Span& region : regions)
      region.is_written ? answer.read(reinterpret_cast<char*>(region.address), region.bytes)
                        : answer.ignore(region.bytes);
  }

 private:
  fs::path linked(int grid) const {
    fs::path program = folder_ / concat("grid", grid);
    if (fs::exists(program)) return program;
    run_program({"aarch64-linux-gnu-ld", "-o", program, environment("ZELLIGE_AARCH64_RUNNER"), folder_ / "kernel.o",
                 "--defsym=grid=" + cpu::function_symbol(grid), "--defsym=arena_bytes=" + cpu::arena_symbol(grid)});
    return program;
  }

  const ir::Program program_;
  const std::string cpu_;  // the oldest will do for "neon", and shows that nothing newer is used
  fs::path folder_;
  mutable std::mutex mutex_;  // over its files
};

[[maybe_unused]] const bool kIsInUse = [] {
  if (environment("ZELLIGE_AARCH64_RUNNER").empty()) return false;
  LLVMInitializeAArch64TargetInfo();
  LLVMInitializeAArch64Target();
  LLVMInitializeAArch64TargetMC();
  LLVMInitializeAArch64AsmPrinter();
  runtime::use_other_cpu(
      {{"neon_bf16", "neon"}, [](const auto& program, const Target& target, const auto& object_file) {
         return std::make_unique<EmulatedExecutable>(program, target, object_file);
       }});
  return true;
}();

}  // namespace
}  // namespace zellige::test::aarch64
