#include "runtime/precompiled.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <system_error>

#include "runtime/binary_cache.h"
#include "runtime/cache_entry.h"
#include "runtime/counters.h"
#include "support/check.h"
#include "support/system.h"
#include "zellige/machine.h"

namespace zellige::runtime {
namespace {

constexpr std::string_view kPrecompiledSuffix = ".precompiled";
constexpr mode_t kReadableByAll = 0644;

struct Folder {
  std::string path;
  // Entries are machine code that we will run. Whoever sets ZELLIGE_PRECOMPILED_DIR vouches for that folder's owner,
  // but a cache's folder may be one that a stranger made first, under /tmp.
  bool is_vouched_for;

  File open() const { return File(::open(path.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC)); }
};

Folder named_folder() { return {environment("ZELLIGE_PRECOMPILED_DIR"), true}; }

std::vector<Folder> folders() {
  const Folder named = named_folder(), cache{cache_directory(), false};
  std::vector<Folder> found;
  if (!named.path.empty()) found.push_back(named);
  std::error_code ignored;
  if (!cache.path.empty() && !std::filesystem::equivalent(cache.path, named.path, ignored)) found.push_back(cache);
  return found;
}

const char* distrust(const Folder& folder, const struct stat& of_folder, const struct stat& of_entry) {
  if ((of_entry.st_mode & S_IWOTH) != 0) return "can be written by anyone";
  if (folder.is_vouched_for)
    return (of_folder.st_mode & S_IWOTH) != 0 ? "is in a folder that anyone can write" : nullptr;
  const bool is_ours = (of_entry.st_uid == geteuid() || of_entry.st_uid == 0) && (of_entry.st_mode & S_IWGRP) == 0;
  return is_ours ? nullptr
                 : "can be changed by another user; to trust them, name the folder in ZELLIGE_PRECOMPILED_DIR";
}

// With neither, there is no such entry.
struct Opened {
  std::string contents;
  const char* problem = nullptr;
};

Opened open_entry(const Folder& folder, const std::string& name) {
  const File directory = folder.open();
  struct stat of_folder {
  }, of_entry{};
  if (fstat(directory.get(), &of_folder) != 0) return {};
  // Build systems and mounted volumes offer their files as links.
  const int links = folder.is_vouched_for ? 0 : O_NOFOLLOW;
  const File file(openat(directory.get(), name.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC | links));
  if (fstat(file.get(), &of_entry) != 0) {
    const bool exists = fstatat(directory.get(), name.c_str(), &of_entry, AT_SYMLINK_NOFOLLOW) == 0;
    return {.problem = exists ? "cannot be read" : nullptr};
  }
  if (const char* problem = distrust(folder, of_folder, of_entry)) return {.problem = problem};
  std::optional<std::string> contents = read_entry(file, of_entry);
  return contents ? Opened{std::move(*contents)} : Opened{.problem = "is damaged"};
}

struct Key {
  Key(std::string_view target, std::string_view code)
      : whole(whole_key_of(concat(target, "\n", code))), name(concat(hash_of(whole), kPrecompiledSuffix)) {}

  std::string whole, name;
};

std::string_view line_of(std::string_view text, int number) {
  for (; number > 0; --number) text.remove_prefix(text.find('\n') + 1);
  return text.substr(0, text.find('\n'));
}

}  // namespace

std::optional<std::string> find_precompiled(std::string_view target, std::string_view code) {
  const Key key(target, code);
  for (const Folder& folder : folders()) {
    const auto [contents, problem] = open_entry(folder, key.name);
    if (contents.starts_with(key.whole)) {
      count(&Stats::cache_hits);
      count(&Stats::disk_hits);
      return contents.substr(key.whole.size());
    }
    // Someone meant this to be used, and would otherwise see only a slow start.
    static std::atomic<bool> has_warned = false;
    if (problem != nullptr && !has_warned.exchange(true))
      std::fprintf(stderr, "zellige: %s/%s is not used: it %s\n", folder.path.c_str(), key.name.c_str(), problem);
  }
  return {};
}

void add_precompiled(std::string_view target, std::string_view code, const std::function<std::string()>& compile) {
  const Key key(target, code);
  const Folder folder = named_folder();
  if (open_entry(folder, key.name).contents.starts_with(key.whole)) return;
  const std::string contents = key.whole + compile();
  if (!write_entry(folder.open(), key.name, contents, kReadableByAll))
    throw std::system_error(errno, std::generic_category(), "cannot write a precompiled kernel to " + folder.path);
}

void require_leave_to_compile(std::string_view kernel, std::string_view target) {
  if (const std::string setting = environment("ZELLIGE_PRECOMPILED_ONLY"); setting.empty() || setting == "0") return;
  fail<CompileError>("[", kernel, "] is not precompiled for ", target, " and these arguments, and ",
                     "ZELLIGE_PRECOMPILED_ONLY is set. Run `zellige precompile` on a program that makes this call; ",
                     "`zellige doctor` says what the folder holds");
}

}  // namespace zellige::runtime

std::vector<zellige::PrecompiledEntry> zellige::survey_precompiled(const std::string& only_folder) {
  using namespace runtime;
  std::vector<PrecompiledEntry> entries;
  for (const Folder& folder : only_folder.empty() ? folders() : std::vector<Folder>{{only_folder, true}}) {
    std::error_code ignored;
    for (const auto& item : std::filesystem::directory_iterator(folder.path, ignored)) {
      if (item.path().extension() != kPrecompiledSuffix) continue;
      const auto [contents, problem] = open_entry(folder, item.path().filename());
      PrecompiledEntry& entry = entries.emplace_back(PrecompiledEntry{folder.path});
      if (problem != nullptr) {
        entry.problem = problem;
      } else if (line_of(contents, 0) != build_id()) {
        entry.problem = "was made by another build of zellige; precompile again with this one";
      } else {
        entry.target = line_of(contents, 2);
      }
    }
  }
  return entries;
}
