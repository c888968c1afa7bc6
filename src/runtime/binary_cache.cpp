// Entries are machine code that we will run, so only the user's own are trusted.
#include "runtime/binary_cache.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <ctime>
#include <optional>
#include <vector>

#include "runtime/cache_entry.h"
#include "runtime/counters.h"
#include "support/check.h"
#include "support/system.h"
#include "zellige/machine.h"

namespace zellige::runtime {

namespace {

constexpr int64_t kDefaultMegabytes = 256;
constexpr std::string_view kSuffix = ".zellige";
constexpr int kAbandonedAfterSeconds = 3600;

int64_t size_limit() {
  const std::string setting = environment("ZELLIGE_CACHE_MB");
  char* end = nullptr;
  const double megabytes = std::strtod(setting.c_str(), &end);
  const bool valid = !setting.empty() && *end == 0 && megabytes >= 0 && megabytes < 1e9;
  return static_cast<int64_t>((valid ? megabytes : kDefaultMegabytes) * (1 << 20));
}

int open_folder(const std::string& path) {
  for (size_t end = 0; end != std::string::npos && !path.empty();) {
    end = path.find('/', end + 1);
    mkdir(path.substr(0, end).c_str(), 0700);
  }
  return open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

std::optional<std::string> find_entry(int folder, const std::string& name, const std::string& key) {
  const File file(openat(folder, name.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  struct stat status {};
  if (fstat(file.get(), &status) != 0 || status.st_uid != geteuid() || (status.st_mode & (S_IWGRP | S_IWOTH)) != 0 ||
      status.st_size > size_limit())
    return {};
  const std::optional<std::string> contents = read_entry(file, status);
  if (!contents || !contents->starts_with(key)) return {};
  futimens(file.get(), nullptr);  // eviction goes by last use
  return contents->substr(key.size());
}

// Removes the least recently used entries until the rest fit. Files that are not ours are left alone.
void evict(int folder) {
  struct Entry {
    std::pair<int64_t, int64_t> used;
    int64_t bytes;
    std::string name;
  };
  DIR* listing = fdopendir(openat(folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (listing == nullptr) return;
  std::vector<Entry> entries;
  while (const dirent* item = readdir(listing)) {
    const std::string_view name = item->d_name;
    struct stat status {};
    if (name.find_first_not_of("0123456789abcdef") != kHashLetters || !name.substr(kHashLetters).starts_with(kSuffix) ||
        fstatat(folder, item->d_name, &status, AT_SYMLINK_NOFOLLOW) != 0 || status.st_uid != geteuid())
      continue;
    if (name.ends_with(kSuffix)) {
      entries.push_back({{status.st_mtim.tv_sec, status.st_mtim.tv_nsec}, status.st_size, item->d_name});
    } else if (std::time(nullptr) - status.st_mtime > kAbandonedAfterSeconds) {
      unlinkat(folder, item->d_name, 0);
    }
  }
  closedir(listing);
  std::sort(entries.begin(), entries.end(), [](const Entry& a, const Entry& b) { return a.used > b.used; });
  int64_t room = size_limit();
  for (const Entry& entry : entries)
    if ((room -= entry.bytes) < 0) unlinkat(folder, entry.name.c_str(), 0);
}

}  // namespace

std::string cached_binary(std::string_view key, const std::function<std::string()>& compile) {
  const std::string whole_key = whole_key_of(key);
  const std::string name = concat(hash_of(whole_key), kSuffix);
  const File folder(size_limit() > 0 ? open_folder(cache_directory()) : -1);
  if (std::optional<std::string> binary = find_entry(folder.get(), name, whole_key)) {
    count(&Stats::cache_hits);
    count(&Stats::disk_hits);
    return std::move(*binary);
  }
  count(&Stats::compiles);
  std::string binary = compile();
  if (kHashLetters + whole_key.size() + binary.size() <= size_limit())
    write_entry(folder, name, whole_key + binary, 0600);
  evict(folder.get());
  return binary;
}

}  // namespace zellige::runtime

std::string zellige::cache_directory() {
  using namespace runtime;
  if (std::string chosen = environment("ZELLIGE_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const std::string base = environment("XDG_CACHE_HOME"); base.starts_with('/')) return base + "/zellige";
  const std::string home = environment("HOME");
  return home.starts_with('/') ? home + "/.cache/zellige" : "";
}
