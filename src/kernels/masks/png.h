#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>

namespace zellige::masking {

using Colour = std::array<uint8_t, 3>;

// Throws std::system_error if the file cannot be written.
void write_png(const std::string& path, int width, int height, const std::function<Colour(int x, int y)>& pixel);

}  // namespace zellige::masking
