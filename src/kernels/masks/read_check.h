// Whether a mask or a score function depends on a read beyond one of its tables: by a proof, or else by a search.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "masks/stray_search.h"
#include "zellige/analysis.h"

namespace zellige::masking {

// Refuses a mask whose answer for one of these pairs depends on a read beyond a table. False if only a device can tell.
// It has no host masks. `what` is as in "[plan] the mask".
bool check_reads(const lang::Function& mask, const Pairs& pairs, std::string_view what);

// Whether the host can rule that out.
bool is_known_sound(const lang::Function& mask, const Pairs& pairs);

// Where the mask depends on a read beyond a table, or on a list that names a block beyond the keys.
lang::Function strays_of(const lang::Function& mask, const Extents& extents);

// Their steps.

// Whether bounds alone show that its reads stay inside. `function` is a score function, or `*mask` itself.
bool is_proven(const lang::Function& function, const lang::Function* mask, const Pairs& pairs);
// A table that is simply too short shows at one of these, so it gets an error even if the call runs on a device.
std::vector<Pair> corners_of(const Pairs& pairs);
// An offset that the mask does not read should not keep the search from the host.
Pairs as_read_by(const lang::Function& mask, Pairs pairs);
// A mask's arguments.
std::array<analysis::Number, kParameters> point_of(const Pair& pair, const Offset& offset);
[[noreturn]] void refuse_stray(std::string_view what, const std::string& read, const Pair& pair, const Offset& offset);

}  // namespace zellige::masking
