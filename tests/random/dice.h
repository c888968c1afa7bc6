#pragma once

#include <cstdint>
#include <initializer_list>
#include <vector>

namespace zellige::test {

// Unlike the standard distributions, it gives the same numbers with every standard library.
class Dice {
 public:
  explicit Dice(uint64_t seed) : state_(seed * 0xD1342543DE82EF95) {}

  // SplitMix64.
  uint64_t bits() {
    uint64_t z = state_ += 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return z ^ z >> 31;
  }
  int below(size_t count) { return static_cast<int>(bits() % count); }
  int between(int low, int high) { return low + below(high - low + 1); }
  bool percent(int chance) { return below(100) < chance; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }
  template <class T>
  T pick(const std::vector<T>& choices) {
    return choices[below(choices.size())];
  }

  // 0 to count - 1, in a random order.
  std::vector<int> permutation(int count) {
    std::vector<int> order;
    for (int i = 0; i < count; ++i) order.insert(order.begin() + below(i + 1), i);
    return order;
  }

 private:
  uint64_t state_;
};

}  // namespace zellige::test
