#include "masks/png.h"

#include <zlib.h>

#include <cerrno>
#include <cstdio>
#include <new>
#include <system_error>

#include "zellige/support.h"

namespace zellige::masking {
namespace {

const Bytef* zlib_bytes(const std::string& text) { return reinterpret_cast<const Bytef*>(text.data()); }

std::string big_endian(uint32_t value) {
  return {static_cast<char>(value >> 24), static_cast<char>(value >> 16), static_cast<char>(value >> 8),
          static_cast<char>(value)};
}

std::string chunk(const char* type, const std::string& data) {
  const std::string body = type + data;
  return big_endian(data.size()) + body + big_endian(crc32(0, zlib_bytes(body), body.size()));
}

}  // namespace

void write_png(const std::string& path, int width, int height, const std::function<Colour(int x, int y)>& pixel) {
  if (path.find('\0') != std::string::npos) fail("a path cannot hold a null character");
  std::string lines;
  for (int y = 0; y < height; ++y) {
    lines += '\0';  // no filter
    for (int x = 0; x < width; ++x)
      for (const uint8_t channel : pixel(x, y)) lines += static_cast<char>(channel);
  }
  uLongf size = compressBound(lines.size());
  std::string packed(size, 0);
  if (compress(reinterpret_cast<Bytef*>(packed.data()), &size, zlib_bytes(lines), lines.size()) != Z_OK)
    throw std::bad_alloc();
  packed.resize(size);

  const std::string rgb_of_eight_bits{8, 2, 0, 0, 0};
  const std::string image = "\x89PNG\r\n\x1A\n" +
                            chunk("IHDR", big_endian(width) + big_endian(height) + rgb_of_eight_bits) +
                            chunk("IDAT", packed) + chunk("IEND", "");
  std::FILE* file = std::fopen(path.c_str(), "wb");
  const bool is_written = file != nullptr && std::fwrite(image.data(), 1, image.size(), file) == image.size();
  if (file == nullptr || std::fclose(file) != 0 || !is_written)
    throw std::system_error(errno, std::generic_category(), "cannot write " + path);
}

}  // namespace zellige::masking
