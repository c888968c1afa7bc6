#include "host_compiler.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "backend/cuda/primitives.h"
#include "control.h"

namespace emulator {
namespace {

// UBSan's handlers are in instructions.inc. Registers that were never set hold a wild pattern.
constexpr const char* kFlags =
    "-std=c++17 -O0 -w -pipe -shared -fPIC -nostdlib -fvisibility=hidden -fno-exceptions -fno-rtti "
    "-fno-asynchronous-unwind-tables -fno-strict-aliasing -ffp-contract=off -fno-sanitize-recover=all "
    "-fsanitize=bounds,signed-integer-overflow,integer-divide-by-zero,shift-exponent " EMULATOR_EXTRA_FLAGS;

std::string read_file(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

size_t find(const std::string& source, std::string_view text, size_t from = 0) {
  const size_t at = source.find(text, from);
  if (at == std::string::npos) throw std::runtime_error("the source lacks '" + std::string(text) + "'");
  return at;
}

// An Entry for each `__global__ void __launch_bounds__(BOUNDS) NAME(`.
std::string entries_of(const std::string& source) {
  std::string entries;
  for (size_t at = source.find("__global__"); at != std::string::npos; at = source.find("__global__", at + 1)) {
    const size_t open = find(source, "(", find(source, "__launch_bounds__", at)), close = find(source, ")", open);
    const size_t start = source.find_first_not_of(" \n", close + 1);
    const std::string name = source.substr(start, source.find_first_of(" (", start) - start);
    entries += "extern \"C\" [[gnu::visibility(\"default\")]] constexpr emulator::Entry " + name +
               "_entry = entry_of<" + name + ">(" + name + ", " + source.substr(open + 1, close - open - 1) + ");\n";
  }
  return entries;
}

std::string host_source(const std::string& source, bool hopper) {
  const size_t begin = find(source, zellige::cuda::kInstructionsBegin);
  const size_t end = find(source, zellige::cuda::kInstructionsEnd, begin);
  const auto line = std::count(source.begin(), source.begin() + ptrdiff_t(end), '\n') + 1;
  return std::string("#define EMULATE_HOPPER ") + (hopper ? "1\n" : "0\n") +
         read_file(EMULATOR_SOURCE_DIR "/machine.h") + source.substr(0, begin) +
         read_file(EMULATOR_SOURCE_DIR "/instructions.inc") + "#line " + std::to_string(line) + "\n" +
         source.substr(end) + "\n" + entries_of(source);
}

void run_compiler(const std::string& input, const std::string& output) {
  std::vector<std::string> words = {EMULATOR_COMPILER, "-o", output, input, library_path()};
  std::istringstream flags(kFlags);
  for (std::string flag; flags >> flag;) words.push_back(flag);
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });

  const std::string log = output + ".log";
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0600);
  pid_t child = 0;
  int status = -1;
  if (posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environ) == 0) waitpid(child, &status, 0);
  posix_spawn_file_actions_destroy(&actions);
  const std::string messages = read_file(log);
  std::remove(log.c_str());
  if (status != 0) throw std::runtime_error(words[0] + " failed:\n" + messages.substr(0, 4000));
}

}  // namespace

HostModule compile_for_host(const std::string& source, bool hopper) {
  HostModule module;
  try {
    const std::string text = host_source(source, hopper);
    const size_t key = std::hash<std::string>()(text + EMULATOR_COMPILER + kFlags + library_path());
    const std::string stem = EMULATOR_CACHE_DIR "/" + std::to_string(key), library = stem + ".so";
    module.source_path = stem + ".cu";
    if (access(library.c_str(), R_OK) != 0) {
      // Built under a name of its own, since tests may run side by side.
      const std::string draft = stem + "." + std::to_string(getpid()), input = draft + ".cpp";
      mkdir(EMULATOR_CACHE_DIR, 0700);
      std::ofstream(module.source_path) << source;
      std::ofstream(input) << text;
      run_compiler(input, draft);
      std::remove(input.c_str());
      std::rename(draft.c_str(), library.c_str());
    }
    module.library = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!module.library) module.error = dlerror();
  } catch (const std::runtime_error& error) {
    module.error = module.source_path + ": " + error.what();
  }
  return module;
}

}  // namespace emulator
