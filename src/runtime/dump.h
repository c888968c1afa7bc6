#pragma once

#include <string_view>

namespace zellige::runtime {

// Whether ZELLIGE_DUMP names a folder.
bool dumping();

// If so, writes `text` there, to a numbered file whose name ends in `name`.
void dump(std::string_view name, std::string_view text);

}  // namespace zellige::runtime
