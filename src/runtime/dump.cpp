#include "runtime/dump.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "support/check.h"

namespace zellige::runtime {

bool dumping() {
  const char* folder = std::getenv("ZELLIGE_DUMP");
  return folder != nullptr && *folder != 0;
}

void dump(std::string_view name, std::string_view text) {
  const char* folder = std::getenv("ZELLIGE_DUMP");
  if (folder == nullptr || *folder == 0) return;
  static std::atomic<int> files{0};
  char number[16];
  std::snprintf(number, sizeof number, "%04d", files++);
  std::string file = concat(getpid(), "-", number, "-", name);
  std::replace_if(
      file.begin(), file.end(), [](unsigned char c) { return std::isalnum(c) == 0 && c != '.' && c != '-'; }, '_');

  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  const std::string path = concat(folder, "/", file);
  std::FILE* stream = std::fopen(path.c_str(), "w");
  bool written = stream != nullptr && std::fwrite(text.data(), 1, text.size(), stream) == text.size();
  if (stream != nullptr) written &= std::fclose(stream) == 0;
  // A debugging aid should not fail the call that it observes.
  if (!written) std::fprintf(stderr, "zellige: cannot write %s for ZELLIGE_DUMP\n", path.c_str());
}

}  // namespace zellige::runtime
