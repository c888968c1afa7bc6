// The files of the disk cache and of precompiled folders. An entry is a checksum, then the whole key, then the binary.
// The file's name is only a hash, so comparing the key is what rules out a collision.
#pragma once

#include <sys/stat.h>

#include <optional>
#include <string>
#include <string_view>

namespace zellige::runtime {

class File {
 public:
  explicit File(int descriptor) : descriptor_(descriptor) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  int get() const { return descriptor_; }

 private:
  int descriptor_;
};

inline constexpr size_t kHashLetters = 16;
std::string hash_of(std::string_view bytes);

// The key with zellige's build, as a line of its own, and its own size, as another.
std::string whole_key_of(std::string_view key);

// The whole key and the binary, unless the file is damaged. `status` is the file's.
std::optional<std::string> read_entry(const File& file, const struct stat& status);

// Writes under another name and renames. Returns false, with errno set, if it could not.
bool write_entry(const File& folder, const std::string& name, const std::string& contents, mode_t mode);

}  // namespace zellige::runtime
