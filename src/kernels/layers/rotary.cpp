#include <algorithm>
#include <array>

#include "linear/checks.h"
#include "linear/site.h"
#include "zellige/layers.h"

namespace zellige {
namespace {

using namespace lang;
using namespace linear;

constexpr int64_t kWidestRotation = 4096;

// A step takes some positions along axis 1, and goes through axis 2.
void trace_rotation(const ArrayType& type, const ArrayType& angles, const int& half, const int& tile,
                    const bool& is_backward) {
  const Ref x = input_like("x", type, 2 * int64_t{half}), out = output_like("out", type, 2 * int64_t{half});
  const Ref cos = input_like("cos", angles, 2 * int64_t{half}), sin = input_like("sin", angles, 2 * int64_t{half});
  grid({tiled(x.size(0), 1), tiled(x.size(1), tile)}, [&](const std::vector<TileRange>& ranges) {
    loop(0, x.size(2), [&](const Expr& head) {
      const auto part = [&](int which) {
        return std::vector<Index>{ranges[0].start, rows(ranges[1]), head, cols(which * half, half)};
      };
      const auto read = [&](const Ref& array, int which) { return cast(array.load(part(which)), DType::F32); };
      const Expr first = read(x, 0), second = read(x, 1);
      const Expr into_first = is_backward ? read(sin, 1) : -read(sin, 0);
      const Expr into_second = is_backward ? -read(sin, 0) : read(sin, 1);
      out.store(part(0), first * read(cos, 0) + second * into_first);
      out.store(part(1), second * read(cos, 1) + first * into_second);
    });
  });
}

ArrayView broadcast_like(ArrayView array, const ArrayView& x) {
  for (int axis = 0; axis < std::min(array.rank, x.rank); ++axis) {
    if (array.shape[axis] != 1) continue;
    array.shape[axis] = x.shape[axis];
    array.strides[axis] = 0;
  }
  return array;
}

}  // namespace

void rotate_halves_into(const ArrayView& out, const ArrayView& x, const ArrayView& cos, const ArrayView& sin,
                        bool is_backward, const Stream& stream) {
  Checks checks("rotate_halves", "x", x);
  if (x.rank != 4 || x.shape[3] % 2 != 0 || x.shape[3] > kWidestRotation)
    checks.refuse("x needs four axes, the last of an even size up to ", kWidestRotation, ", but is ", to_string(x));
  std::array arrays{x, broadcast_like(cos, x), broadcast_like(sin, x), out};
  checks.input("cos", arrays[1], shape_of(x));
  checks.input("sin", arrays[2], shape_of(x), cos.dtype);
  checks.output("out", out, shape_of(x), x.dtype);
  if (x.size() == 0) return;

  if (x.shape[1] < x.shape[2])
    for (ArrayView& array : arrays) array = array.swap_axes(1, 2);
  NamedArguments arguments;
  arguments.add("x", arrays[0]).add("cos", arrays[1]).add("sin", arrays[2]).add("out", arrays[3]);
  const Site site(x.device, stream);
  const int half = static_cast<int>(x.shape[3] / 2), tile = site.is_cpu() ? 8 : std::clamp(2048 / half, 1, 32);
  site.run(cached_kernel("rotate_halves", trace_rotation, ArrayType(x), ArrayType(cos), half, tile, is_backward),
           arguments);
}

}  // namespace zellige
