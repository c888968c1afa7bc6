#pragma once

#include <string>
#include <string_view>

namespace zellige {

// Empty if the variable is not set.
std::string environment(const char* name);

// Returns false, with errno set, if it could not.
bool write_file(const std::string& path, std::string_view bytes);

}  // namespace zellige
