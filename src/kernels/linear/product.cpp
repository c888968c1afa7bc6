#include "linear/product.h"

#include <algorithm>

namespace zellige::linear {
namespace {

using namespace lang;

// What a leading axis is to the kernel.
constexpr char kParallel = 'p', kSummed = 's';

int64_t size_along(const Product& product, int axis) {
  for (const ArrayView* array : {&product.out, &product.a})
    if (array->shape[axis] != 1) return array->shape[axis];
  return product.b.shape[axis];
}

// Many small products with one b are one tall product, and a sum of products is one deep product.
bool try_to_fold_away(Product& product, int axis, const std::vector<ArrayView*>& arrays) {
  auto& [out, a, b, acc] = product;
  const int row = out.rank - 2, col = out.rank - 1;
  const int64_t size = size_along(product, axis);
  const auto spans = [&](const ArrayView& array) { return array.shape[axis] == size; };
  if (size == 1) return true;
  if (spans(a) && spans(b) && !spans(out) && try_to_fold({{&a, axis, col}, {&b, axis, row}})) return true;
  std::vector<Fold> into_rows, into_next;
  bool next_is_alike = axis + 1 < row;
  for (ArrayView* array : arrays) {
    if (array != &b) into_rows.push_back({array, axis, row});
    into_next.push_back({array, axis, axis + 1});
    next_is_alike &= spans(*array) == (array->shape[axis + 1] != 1);
  }
  return (spans(a) && !spans(b) && spans(out) && try_to_fold(into_rows)) || (next_is_alike && try_to_fold(into_next));
}

void fold_batch(Product& product) {
  std::vector<ArrayView*> arrays = {&product.out, &product.a, &product.b};
  if (product.acc) arrays.push_back(&*product.acc);
  for (int axis = product.out.rank - 3; axis >= 0; --axis) {
    if (!try_to_fold_away(product, axis, arrays)) continue;
    for (ArrayView* array : arrays) remove_axis(*array, axis);
  }
}

Place broadcast_place(const Ref& array, const Place& place, const Place& offsets) {
  Place own;
  for (int axis = 0; axis < place.size(); ++axis)
    own.push_back(where(array.size(axis) == 1, 0, place[axis] + offsets[axis]));
  return own;
}

// The row and column of a block, from its number.
Place order_blocks(const Expr& number, const Expr& down, const Expr& across, int together) {
  if (together == 1) return unravel(number, {down, across});
  const Place band = unravel(number, {down, across * together});
  const Expr top = band[0] * together;
  const Place within = unravel(band[1], {across, minimum(down - top, together)});
  return {top + within[1], within[0]};
}

struct ProductTypes {
  ArrayType out, a, b;
  std::optional<ArrayType> acc;
  bool operator==(const ProductTypes&) const = default;
};

void trace_product(const ProductTypes& product, const std::string& roles, const ProductSchedule& schedule) {
  const Ref out = output_like("out", product.out), a = input_like("a", product.a), b = input_like("b", product.b);
  const std::optional<Ref> acc = optional_input("acc", product.acc);
  const int row_axis = out.rank() - 2;
  Place parallel, summed;
  for (int axis = 0; axis < row_axis; ++axis) {
    parallel.push_back(roles[axis] == kParallel ? out.size(axis) : 1);
    summed.push_back(roles[axis] == kSummed ? where(a.size(axis) == 1, b.size(axis), a.size(axis)) : 1);
  }
  const Expr down = ceil_div(out.size(row_axis), schedule.rows),
             across = ceil_div(out.size(row_axis + 1), schedule.cols);
  const Expr blocks = product_of(parallel) * down * across;

  struct Block {
    Expr matrix;
    Place place;  // of that matrix
    Expr row, col;
  };
  const auto block_at = [&](const Expr& index) {
    const Place split = parallel.empty() ? Place{0, index} : unravel(index, {product_of(parallel), down * across});
    const Place block = order_blocks(split[1], down, across, schedule.row_blocks_together);
    return Block{split[0], unravel(split[0], parallel), block[0] * schedule.rows, block[1] * schedule.cols};
  };
  const auto multiply = [&](const Block& block, const std::optional<Steps>& steps) {
    Var sum(full(schedule.rows, schedule.cols, 0.0F));
    const auto add_term = [&](const Expr& term) {
      const Place offsets = unravel(term, summed);
      add_product(sum, {a, broadcast_place(a, block.place, offsets), block.row},
                  {b, broadcast_place(b, block.place, offsets), block.col}, schedule.depth, steps);
    };
    roles.find(kSummed) == std::string::npos ? add_term(0) : loop(0, product_of(summed), add_term);
    return Expr(sum);
  };
  const auto finish = [&](const Block& block, const Expr& sum) {
    const std::vector<Index> tile = at(block.place, {rows(block.row, schedule.rows), cols(block.col, schedule.cols)});
    out.store(tile, acc ? sum + whole(acc->load(tile)) : sum);
  };
  if (schedule.pieces == 1) {
    const auto one_block = [&](const Expr& index) {
      const Block block = block_at(index);
      finish(block, multiply(block, std::nullopt));
    };
    return grid(blocks, one_block, schedule.grid);
  }

  const Expr pieces = maximum(parameter("pieces", DType::I64), 1),
             steps = ceil_div(a.size(row_axis + 1), schedule.depth);
  // With the result's own edges, at which a CPU's dot stops.
  const Ref sums = scratch(DType::F32, {pieces, product_of(parallel), out.size(row_axis), out.size(row_axis + 1)});
  const auto slot = [&](const Expr& piece, const Block& block) {
    return std::vector<Index>{piece, block.matrix, rows(block.row, schedule.rows), cols(block.col, schedule.cols)};
  };
  const auto one_piece = [&](const std::vector<TileRange>& at) {
    const Expr piece = at[0].start;
    const Block block = block_at(at[1].start);
    const Steps own{trunc_div(piece * steps, pieces), trunc_div((piece + 1) * steps, pieces)};
    sums.store(slot(piece, block), multiply(block, own));
  };
  grid({tiled(pieces, 1), tiled(blocks, 1)}, one_piece, schedule.grid);
  grid(blocks, [&](const Expr& index) {
    const Block block = block_at(index);
    Var sum(full(schedule.rows, schedule.cols, 0.0F));
    loop(0, pieces, [&](const Expr& piece) { sum += whole(sums.load(slot(piece, block))); });
    finish(block, sum);
  });
}

ArrayView transposed(const ArrayView& array) { return array.swap_axes(array.rank - 2, array.rank - 1); }

}  // namespace

// The padding of both tiles is zero, so it may as well count.
void add_product(Var& sum, const Factor& a, const Factor& b, int depth, const std::optional<Steps>& some) {
  const Steps steps = some ? *some : Steps{0, ceil_div(a.array.size(a.array.rank() - 1), depth)};
  loop(steps.begin, steps.end, [&](const Expr& step) {
    const Expr left = a.array.load(at(a.place, {rows(a.start, sum.rows()), cols(step * depth, depth)}));
    const Expr right = b.array.load(at(b.place, {rows(step * depth, depth), cols(b.start, sum.cols())}));
    sum = dot(whole(left), whole(right), sum);
  });
}

void run(const Site& site, Product product) {
  if (product.out.size() == 0) return;
  fold_batch(product);
  const auto& [out, a, b, acc] = product;
  const int row_axis = out.rank - 2;
  std::string roles;
  for (int axis = 0; axis < row_axis; ++axis) roles += out.shape[axis] == 1 ? kSummed : kParallel;
  const int64_t m = out.shape[row_axis], n = out.shape[row_axis + 1], k = b.shape[row_axis];
  ProductSchedule schedule = site.schedule_for(ProductShape{out.size() / (m * n), m, n, k, a.dtype, b.dtype, out.dtype,
                                                            a.strides[row_axis + 1] == 1, b.strides[row_axis] == 1});
  NamedArguments arguments;
  arguments.add("out", out).add("a", a).add("b", b).add("acc", acc);
  if (schedule.pieces > 1) arguments.add("pieces", int64_t{schedule.pieces});
  schedule.pieces = std::min(schedule.pieces, 2);
  site.run(cached_kernel("matmul", trace_product, ProductTypes{out, a, b, acc}, roles, schedule), arguments);
}

void run_backward(const Site& site, const Product& product, const std::optional<ArrayView>& a_gradient,
                  const std::optional<ArrayView>& b_gradient) {
  if (a_gradient) run(site, {*a_gradient, product.out, transposed(product.b)});
  if (b_gradient) run(site, {*b_gradient, transposed(product.a), product.out});
}

}  // namespace zellige::linear
