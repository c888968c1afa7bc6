#include "backend/cuda/shuffle_route.h"

#include <algorithm>

#include "backend/cuda/emitter.h"
#include "ir/shuffles.h"

namespace zellige::cuda {
namespace {

constexpr size_t kMaxOrigins = 8;  // past this, a slot's shuffles cost more than a trip through shared memory

struct Holder {
  int thread = 0, slot = 0;
};

// By position.
std::vector<Holder> holders_of(const RegisterLayout& layout, int axis) {
  std::vector<Holder> holders(layout.covered(axis));
  for (int thread = 0; thread < layout.threads_along(axis); ++thread)
    for (int slot = 0; slot < layout.slots(axis); ++slot) holders[layout.position(axis, thread, slot)] = {thread, slot};
  return holders;
}

void add(ShuffleRoute::Slot& slot, const ShuffleRoute::Origin& origin) {
  const auto found = std::ranges::find_if(slot.origins, [&](const ShuffleRoute::Origin& each) {
    return each.tile == origin.tile && each.slot == origin.slot;
  });
  if (found == slot.origins.end()) return slot.origins.push_back(origin);
  found->crosses_lanes |= origin.crosses_lanes;
}

}  // namespace

ShuffleRoute::ShuffleRoute(const Facts& facts, const ir::Op& shuffle, const Distribution& distribution) {
  const ir::ShuffleOperands operands(facts.program(), shuffle);
  const int axis = operands.axis;
  const RegisterLayout result(distribution, facts.domain(shuffle));
  std::vector<RegisterLayout> tiles;
  for (const ir::Value tile : operands.tiles) tiles.emplace_back(distribution, facts.extents(tile));
  if (!is_unrolled(result) || !std::ranges::all_of(tiles, is_unrolled)) {
    why_shared = "its tiles are too large for registers";
    return;
  }

  std::vector<std::vector<Holder>> holders;
  holders.reserve(tiles.size());
  for (const RegisterLayout& tile : tiles) holders.push_back(holders_of(tile, axis));
  const int lanes = result.threads_along(axis) / result.parts(axis);
  const auto indices = ir::known_indices(
      facts.program(), [&](ir::Value each) { return facts.definition(each); }, shuffle);
  slots.resize(result.slots(axis));
  const auto take = [&](Slot& slot, int thread, int64_t index) {
    const auto place = operands.place_of(index);
    slot.may_be_zero |= !place;
    if (!place) return;
    // Every thread holds an axis of size 1.
    const Holder from = tiles[place->tile].extent(axis) == 1 ? Holder{thread} : holders[place->tile][place->position];
    add(slot, {place->tile, from.slot, from.thread != thread});
    if (from.thread / lanes != thread / lanes) why_shared = "elements move between warps";
    if (slot.origins.size() > kMaxOrigins) why_shared = "an element may come from too many registers";
  };

  for (int thread = 0; indices && thread < result.threads_along(axis); ++thread) {
    for (int slot = 0; slot < slots.size() && is_in_registers(); ++slot)
      if (const int at = result.position(axis, thread, slot); at < result.extent(axis))
        take(slots[slot], thread, (*indices)[at]);
  }
  if (indices) return;
  // The first thread and the last are the furthest from any other.
  for (int index = -1; index < operands.starts.back() && is_in_registers(); ++index)
    for (const int thread : {0, result.threads_along(axis) - 1}) take(slots[0], thread, index);
  std::ranges::fill(slots, Slot(slots[0]));
}

int ShuffleRoute::warp_shuffles() const {
  int count = 0;
  for (const Slot& slot : slots)
    count += static_cast<int>(std::ranges::count(slot.origins, true, &Origin::crosses_lanes));
  return count;
}

}  // namespace zellige::cuda
