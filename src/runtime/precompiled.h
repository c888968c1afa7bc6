// Folders of binaries that `zellige precompile` made, perhaps on another machine and as another user. They are read
// before the disk cache, and are neither touched nor evicted. docs/precompile.md says whose entries are trusted.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace zellige::runtime {

// `target` is one line, which people read. With `code` it must hold all that decides whether the binary serves.
// Counts a hit.
std::optional<std::string> find_precompiled(std::string_view target, std::string_view code);

// Into ZELLIGE_PRECOMPILED_DIR, unless it is there. Throws std::system_error if it cannot be written.
void add_precompiled(std::string_view target, std::string_view code, const std::function<std::string()>& compile);

// Throws CompileError if ZELLIGE_PRECOMPILED_ONLY is set. Ask before the disk cache: a warm one would hide, on the
// machine that tests a folder, what the folder lacks.
void require_leave_to_compile(std::string_view kernel, std::string_view target);

}  // namespace zellige::runtime
