// The keys through which a mask reads positions.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/ir.h"
#include "kernels/attention/mask_data.h"

namespace zellige::masking {

enum Side : uint8_t { kQueries, kKeys };

struct TokenKey {
  Side side;
  lang::Function function;  // int64, over a mask's parameters; it reads only its own side's position
  std::string description;
  std::optional<ir::Value> value;  // the integer or bool of the mask's function that it equals, if any
};

// Places in a list of keys, the most significant first.
using KeyChoice = std::vector<int>;

struct FoundKeys {
  std::vector<TokenKey> keys;
  std::vector<KeyChoice> candidates;  // keys that meet in one operation, and so are worth trying together
};

// It finds the first `most`.
FoundKeys find_sort_keys(const lang::Function& mask, int most);

}  // namespace zellige::masking
