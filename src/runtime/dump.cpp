#include "runtime/dump.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cctype>
#include <cstdio>
#include <filesystem>

#include "support/check.h"
#include "support/system.h"

namespace zellige::runtime {

bool dumping() { return !environment("ZELLIGE_DUMP").empty(); }

void dump(std::string_view name, std::string_view text) {
  const std::string folder = environment("ZELLIGE_DUMP");
  if (folder.empty()) return;
  static std::atomic<int> files{0};
  char number[16];
  std::snprintf(number, sizeof number, "%04d", files++);
  std::string file = concat(getpid(), "-", number, "-", name);
  std::replace_if(
      file.begin(), file.end(), [](unsigned char c) { return std::isalnum(c) == 0 && c != '.' && c != '-'; }, '_');

  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  const std::string path = concat(folder, "/", file);
  // A debugging aid should not fail the call that it observes.
  if (!write_file(path, text)) std::fprintf(stderr, "zellige: cannot write %s for ZELLIGE_DUMP\n", path.c_str());
}

}  // namespace zellige::runtime
