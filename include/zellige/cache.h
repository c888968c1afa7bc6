// Caches for an op's host code. Any thread may use them, and so may a child of `fork`.
#pragma once

#include <algorithm>
#include <any>
#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <unordered_map>

#include "zellige/language.h"

namespace zellige {

namespace detail {

// The one lock of all in-memory caches. It is held only to look up or insert, never while an entry is built or
// destroyed. `fork` waits for it, so a child never finds it taken or a cache half changed.
[[nodiscard]] std::unique_lock<std::mutex> lock_caches();

using OptionsTest = std::function<bool(const std::any& kept)>;
std::optional<Kernel> find_kernel(std::string_view name, const OptionsTest& matches);
Kernel keep_kernel(std::string_view name, const OptionsTest& matches, std::any options, const Kernel& kernel);

}  // namespace detail

inline constexpr size_t kKernelsKept = 256;  // of each name; the least recently used goes first

// The kernel that `trace(options...)` traces, kept for the next call with equal options:
//
//   void trace_scale(DType dtype, int width);
//   cached_kernel("scale", trace_scale, x.dtype, 64)(arguments, stream);
//
// `trace` is a function, or a lambda that captures nothing, so the options are all that it can depend on. Give a struct
// of options `operator==(...) const = default`, and a field that is added later is part of the key too. For an array
// pass its ArrayType, and for a scalar function its FunctionCode.
template <class Trace, std::equality_comparable... Options>
requires requires(Trace trace) { +trace; }
Kernel cached_kernel(std::string_view name, Trace trace, const Options&... options) {
  const auto function = +trace;
  using Key = std::tuple<decltype(+trace), Options...>;
  const auto wanted = std::tie(function, options...);
  const detail::OptionsTest matches = [&wanted](const std::any& kept) {
    const Key* key = std::any_cast<Key>(&kept);
    return key != nullptr && *key == wanted;
  };
  if (std::optional<Kernel> found = detail::find_kernel(name, matches)) return *std::move(found);
  return detail::keep_kernel(name, matches, Key(wanted),
                             lang::trace_kernel(std::string(name), [&] { function(options...); }));
}

// What a kernel is traced for, of an array whose sizes it reads at run time.
struct ArrayType {
  ArrayType(const ArrayView& array) : dtype(array.dtype), rank(array.rank) {}
  bool operator==(const ArrayType&) const = default;

  DType dtype;
  int rank;
};

// For anything else that an op derives and keeps, such as the tables of a plan.
//
// Keeps the most recently used values. Threads that miss at once each build the value, and
// all get the first that was finished; none waits for another, which could be a thread that `fork` has left behind.
template <class Value>
class LruCache {
 public:
  explicit LruCache(size_t capacity) : capacity_(capacity) {}

  std::shared_ptr<Value> find(const std::string& key) {
    const auto lock = detail::lock_caches();
    const auto found = entries_.find(key);
    if (found == entries_.end()) return nullptr;
    found->second.used = ++clock_;
    return found->second.value;
  }

  std::shared_ptr<Value> insert(const std::string& key, const std::shared_ptr<Value>& value) {
    std::shared_ptr<Value> evicted;  // outlives the lock
    const auto lock = detail::lock_caches();
    std::shared_ptr<Value> kept = entries_.try_emplace(key, Entry{value, ++clock_}).first->second.value;
    if (entries_.size() > capacity_) {
      const auto oldest = std::min_element(entries_.begin(), entries_.end(),
                                           [](const auto& a, const auto& b) { return a.second.used < b.second.used; });
      evicted = std::move(oldest->second.value);
      entries_.erase(oldest);
    }
    return kept;
  }

  // `build` returns a Value.
  template <class Build>
  std::shared_ptr<Value> get(const std::string& key, const Build& build) {
    std::shared_ptr<Value> found = find(key);
    return found ? found : insert(key, std::make_shared<Value>(build()));
  }

 private:
  struct Entry {
    std::shared_ptr<Value> value;
    uint64_t used;
  };

  size_t capacity_;
  uint64_t clock_ = 0;
  std::unordered_map<std::string, Entry> entries_;
};

}  // namespace zellige
