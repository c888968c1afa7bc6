#include "attention/dropout.h"

#include <algorithm>
#include <cmath>

#include "zellige/algorithms.h"
#include "zellige/signature.h"

namespace zellige::attend {
namespace {

using namespace lang;
using enum DType;

Expr mix64(const Expr& x) { return mix_bits(x + 0x1E3779B97F4A7C15); }

}  // namespace

Dropout::Dropout(std::optional<DType> seed_array)
    : threshold_(parameter("dropout_threshold", I32)), gain_(parameter("dropout_gain", F32)) {
  if (seed_array) {
    array_ = input("seed", *seed_array, {kAnySize});
  } else {
    number_ = parameter("seed", I64);
  }
}

void Dropout::add_arguments(const AttentionOptions& options, NamedArguments& arguments) {
  const double share = options.dropout;
  arguments.add("dropout_threshold", std::min<int64_t>(INT32_MIN + std::llround(std::ldexp(share, 32)), INT32_MAX));
  arguments.add("dropout_gain", share < 1 ? 1 / (1 - share) : 0.0);
  const auto* array = std::get_if<ArrayView>(&options.seed);
  if (array == nullptr) {
    arguments.add("seed", std::get<int64_t>(options.seed));
  } else {
    arguments.add("seed", array->rank == 0 ? array->insert_axis(0) : *array);
  }
}

Expr Dropout::seed() const {
  if (!array_) return number_;
  const Expr first = cast(array_->at({0}), I64), second = cast(array_->at({1}), I64);
  return where(array_->size(0) == 1, first, (first << 32) | (second & 0xFFFFFFFF));
}

// Each query and each key is hashed in full, which leaves two multiplications for each pair.
Expr Dropout::keeps(const Expr& b, const Expr& h, const Expr& i, const Expr& j) const {
  // A call on a shard has its first query, key, sample and head after the seed. A shorter array reads zero.
  const auto moved = [&](const Expr& key, int word) { return array_ ? key + cast(array_->at({word}), I64) : key; };
  const Expr sample = mix64(moved(mix64(seed()), 4) + cast(b, I64)), head = mix64(moved(sample, 5) + cast(h, I64));
  const auto hash = [](const Expr& position, const Expr& key) {
    return mix_bits(cast(position, I32) + cast(key, I32));
  };
  const Expr query = hash(i, moved(head, 2)), key = hash(j, moved(sample, 3));
  return mix_pair(query, key, hash(i, moved(head >> 32, 2))) >= threshold_;
}

}  // namespace zellige::attend
