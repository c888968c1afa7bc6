// matmul's public calls: they check their arguments, and give all the arrays one rank.
#include <algorithm>

#include "linear/checks.h"
#include "linear/product.h"
#include "zellige/linear.h"

namespace zellige {
namespace {

using namespace linear;

// A vector is one row on the left and one column on the right, and the result lacks that axis.
class Operands {
 public:
  Operands(const ArrayView& a, const ArrayView& b)
      : checks("matmul", "a", a),
        lacks_rows_(a.rank == 1),
        lacks_cols_(b.rank == 1),
        rank_(std::max({a.rank, b.rank, 2})) {
    checks.input("b", b);
    const auto refuse = [&](std::string_view rule) {
      checks.refuse(rule, ", but a is ", to_string(a), " and b is ", to_string(b));
    };
    if (a.rank == 0 || b.rank == 0) refuse("a and b each need an axis");
    const ArrayView left = as_a(a), right = as_b(b);
    if (left.shape[rank_ - 1] != right.shape[rank_ - 2]) refuse("a [..., M, K] and b [..., K, N] must agree on K");
    for (int axis = 0; axis < rank_ - 2; ++axis) {
      const int64_t first = left.shape[axis], second = right.shape[axis];
      if (first != second && first != 1 && second != 1) refuse("the leading axes must be equal or 1");
      shape.push_back(first == 1 ? second : first);
    }
    if (!lacks_rows_) shape.push_back(left.shape[rank_ - 2]);
    if (!lacks_cols_) shape.push_back(right.shape[rank_ - 1]);
  }

  ArrayView as_a(const ArrayView& array) const { return with_rank(array, rank_); }
  ArrayView as_b(const ArrayView& array) const { return with_rank(lacks_cols_ ? array.insert_axis(1) : array, rank_); }
  ArrayView as_out(ArrayView array) const {
    if (lacks_cols_) array = array.insert_axis(array.rank);
    return lacks_rows_ ? array.insert_axis(array.rank - 1) : array;
  }

  // Broadcast to the result's shape.
  std::optional<ArrayView> checked_acc(const std::optional<ArrayView>& acc) {
    if (!acc) return std::nullopt;
    checks.input("acc", acc);
    ArrayView view = with_rank(*acc, static_cast<int>(shape.size()));
    for (int axis = 0; axis < shape.size(); ++axis) {
      if (view.shape[axis] != 1) continue;
      view.shape[axis] = shape[axis];
      view.strides[axis] = 0;
    }
    if (shape_of(view) != shape) {
      checks.refuse("acc must broadcast to the product, ",
                    to_string(ArrayView(nullptr, acc->dtype, shape, acc->device)), ", but it is ", to_string(*acc));
    }
    return as_out(view);
  }

  Checks checks;
  Shape shape;  // of the result

 private:
  bool lacks_rows_, lacks_cols_;
  int rank_;
};

}  // namespace

std::vector<int64_t> matmul_shape(const ArrayView& a, const ArrayView& b) { return Operands(a, b).shape; }

DType matmul_dtype(const ArrayView& a, const ArrayView& b, const MatmulOptions& options) {
  if (!options.out_dtype) return a.dtype == b.dtype && options.acc.value_or(a).dtype == a.dtype ? a.dtype : DType::F32;
  Checks("matmul", "a", a).floats("out_dtype", *options.out_dtype);
  return *options.out_dtype;
}

Array matmul(const ArrayView& a, const ArrayView& b, const MatmulOptions& options) {
  Array out = Array::empty(matmul_dtype(a, b, options), matmul_shape(a, b), a.device, options.stream);
  matmul_into(out, a, b, options);
  return out;
}

void matmul_into(const ArrayView& out, const ArrayView& a, const ArrayView& b, const MatmulOptions& options) {
  Operands operands(a, b);
  const std::optional<ArrayView> acc = operands.checked_acc(options.acc);
  operands.checks.output("out", out, operands.shape, options.out_dtype.value_or(out.dtype));
  run(Site(a.device, options.stream), {operands.as_out(out), operands.as_a(a), operands.as_b(b), acc});
}

MatmulGradients matmul_backward(const ArrayView& cotangent, const ArrayView& a, const ArrayView& b,
                                const Stream& stream) {
  const auto like = [&](const ArrayView& input) {
    return Array::empty(input.dtype, shape_of(input), a.device, stream);
  };
  MatmulGradients gradients{like(a), like(b)};
  matmul_backward_into({gradients.a, gradients.b}, cotangent, a, b, stream);
  return gradients;
}

void matmul_backward_into(const MatmulGradientViews& gradients, const ArrayView& cotangent, const ArrayView& a,
                          const ArrayView& b, const Stream& stream) {
  Operands operands(a, b);
  operands.checks.input("the cotangent", cotangent, operands.shape);
  operands.checks.gradient("a", gradients.a, a);
  operands.checks.gradient("b", gradients.b, b);
  run_backward(Site(a.device, stream), {operands.as_out(cotangent), operands.as_a(a), operands.as_b(b)},
               gradients.a ? std::optional(operands.as_a(*gradients.a)) : std::nullopt,
               gradients.b ? std::optional(operands.as_b(*gradients.b)) : std::nullopt);
}

}  // namespace zellige
