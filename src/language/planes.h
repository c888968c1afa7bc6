// Tiles of three and four axes. The IR has only matrices, so such a tile is a recipe for its planes: the matrices along
// any two of its axes. Loads, arithmetic and new orders of the axes only add to the recipe. Whatever needs the
// elements, such as a store or a sum, runs the recipe in a loop over the other axes. So
//
//   d = a[r, None, :] - b[None, c, :]       for i in r:
//   out[r, c] = (d * d).sum(axis=2)             d = a[i, :] - b[c, :]
//                                               sums[i, :] = (d * d).sum(axis=1)
//                                           out[r, c] = sums
//
// and all of d never exists at once. held.h says where results such as `sums` are kept.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <vector>

#include "zellige/language.h"

namespace zellige::lang {

using Sides = std::vector<int>;

// So few planes are unrolled, and stay in registers.
inline constexpr int kMostUnrolledPlanes = 4;

// The axes of a tile that run along a plane's rows and along its columns. Either may be kNewAxis.
using PlaneAxes = std::array<int, 2>;

struct Plane {
  PlaneAxes axes;
  std::vector<Expr> positions;  // along each axis of the tile; 0 along the plane's own

  bool runs_along(int axis) const { return axis == axes[0] || axis == axes[1]; }
  Plane moved(int axis, const Expr& position) const;
  // `value`, broadcast to this plane of a tile with those sides.
  Expr filled(const Sides& sides, const Expr& value) const;
};

// From the best one to work along, which is the last that is not tiny.
std::vector<int> axes_by_merit(const Sides& sides);
// The plane to work in when nothing else chooses one.
PlaneAxes usual_axes(const Sides& sides);
int64_t count_planes(const Sides& sides, PlaneAxes axes);

// Runs recipes, and each only once for a plane. Its values belong to one block, so an inner block needs its own reader.
class PlaneReader {
 public:
  // A matrix or scalar that broadcasts to the plane. It has no extents, and its padding is anything.
  Expr operator()(const Expr& tile, Plane plane);
  // As the ops on matrices take it: with the tile's own sides and extents.
  Expr matrix(const Expr& tile, const Plane& plane);

 private:
  std::map<std::vector<int>, Expr> done_;
};

// It sees no side of 1 as an axis of the plane, and the rows' axis comes before the columns'.
using PlaneSource = std::function<Expr(PlaneReader&, const Plane&)>;

struct Recipe {
  PlaneSource source;
  int depth = 0;            // of the recipes that it runs
  int line = 0;             // of the kernel's source
  std::vector<Expr> parts;  // if it is in the form that loops carry
};

struct TileShape {
  Sides sides;
  std::vector<Extent> extents;

  static TileShape of(const Expr& tile);
  // Of shapes that line up at their last axes.
  static TileShape broadcast(const std::vector<TileShape>& shapes);
  TileShape without(int axis) const;  // which keeps a side of 1
  Expr given_to(Expr tile) const;
};

// A tile with no extents. `operands` are what the source reads.
Expr from_recipe(DType dtype, const Sides& sides, const std::vector<Expr>& operands, PlaneSource source);

// An elementwise op on operands that broadcast, of which one has more than two axes.
Expr on_each_plane(DType dtype, std::vector<Expr> operands, const std::function<Expr(const std::vector<Expr>&)>& op);
bool has_planes(const std::vector<Expr>& operands);

// A loop may stop at `counts`, which has a bound for each axis, or none. An unrolled one does not.
void for_each_plane(const Sides& sides, PlaneAxes axes, const std::vector<std::optional<Expr>>& counts,
                    const std::function<void(PlaneReader&, const Plane&)>& body);

}  // namespace zellige::lang
