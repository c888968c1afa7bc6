#include "runtime/cache_entry.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cinttypes>
#include <cstdio>

#include "runtime/binary_cache.h"
#include "support/check.h"

namespace zellige::runtime {
namespace {

constexpr int64_t kMaxEntryBytes = 256 << 20;

bool write_all(const File& file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(file.get(), bytes.data(), bytes.size());
    if (written <= 0) return false;
    bytes.remove_prefix(written);
  }
  return true;
}

}  // namespace

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

// FNV-1a.
std::string hash_of(std::string_view bytes) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001B3;
  char letters[kHashLetters + 1];
  std::snprintf(letters, sizeof letters, "%016" PRIx64, hash);
  return letters;
}

std::string whole_key_of(std::string_view key) { return concat(build_id(), "\n", key.size(), "\n", key); }

std::optional<std::string> read_entry(const File& file, const struct stat& status) {
  if (!S_ISREG(status.st_mode) || status.st_size < kHashLetters || status.st_size > kMaxEntryBytes) return {};
  std::string entry(status.st_size, 0);
  if (read(file.get(), entry.data(), entry.size()) != status.st_size) return {};
  std::string contents = entry.substr(kHashLetters);
  if (!entry.starts_with(hash_of(contents))) return {};
  return contents;
}

bool write_entry(const File& folder, const std::string& name, const std::string& contents, mode_t mode) {
  static std::atomic<int> drafts{0};
  const std::string draft = concat(name, ".", getpid(), ".", drafts++);
  const File file(openat(folder.get(), draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
  if (file.get() < 0) return false;
  fchmod(file.get(), mode);  // whatever the umask
  if (write_all(file, hash_of(contents) + contents) &&
      renameat(folder.get(), draft.c_str(), folder.get(), name.c_str()) == 0)
    return true;
  const int reason = errno;
  unlinkat(folder.get(), draft.c_str(), 0);
  errno = reason;
  return false;
}

}  // namespace zellige::runtime
