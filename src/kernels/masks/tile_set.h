#pragma once

#include <algorithm>
#include <cstring>
#include <span>
#include <string_view>
#include <unordered_map>

#include "zellige/array.h"
#include "zellige/support.h"

namespace zellige::masking {

// A growing host array of int32. Unlike a vector it gets huge pages, and page faults are most of a long plan's time.
class Words {
 public:
  static constexpr int64_t kMaxSize = 1 << 29;

  static void require_fits(int64_t size) {
    if (size > kMaxSize) fail("a plan may hold at most 2^29 visits and 2 GiB of distinct bit tiles; split the call");
  }

  int64_t size() const { return size_; }
  const int32_t* data() const { return static_cast<const int32_t*>(storage_.data); }

  // It is not below the size.
  void set_capacity(int64_t capacity) {
    const Array larger = Array::empty(DType::I32, {std::min(capacity, kMaxSize)});
    std::memcpy(larger.data, data(), size_ * sizeof(int32_t));
    storage_ = larger;
  }

  void append(std::span<const int32_t> more) {
    const int64_t size = size_ + static_cast<int64_t>(more.size());
    require_fits(size);
    if (size > storage_.shape[0]) set_capacity(4 * size);
    std::copy(more.begin(), more.end(), static_cast<int32_t*>(storage_.data) + size_);
    size_ = size;
  }

  Array as_array(const std::vector<int64_t>& shape) const { return {{data(), DType::I32, shape}, storage_.owner()}; }

 private:
  Array storage_ = Array::empty(DType::I32, {0});
  int64_t size_ = 0;
};

// Bit tiles of one shape, each stored once.
class TileSet {
 public:
  TileSet(int words, int queries) : words_(words), queries_(queries) {}

  // The number of the tile with these [words][queries] contents.
  int32_t insert(const int32_t* tile) {
    const size_t size = words_ * queries_;
    const size_t hash = std::hash<std::string_view>()({reinterpret_cast<const char*>(tile), size * sizeof(int32_t)});
    for (auto [at, end] = numbers_.equal_range(hash); at != end; ++at)
      if (std::equal(tile, tile + size, contents_.data() + at->second * size)) return at->second;
    contents_.append({tile, size});
    return numbers_.emplace(hash, static_cast<int32_t>(numbers_.size()))->second;
  }

  Array as_array() const { return contents_.as_array({static_cast<int64_t>(numbers_.size()), words_, queries_}); }

 private:
  int words_, queries_;
  Words contents_;
  std::unordered_multimap<size_t, int32_t> numbers_;
};

}  // namespace zellige::masking
