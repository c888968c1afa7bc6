// Layer norm and RMS norm, of an array or of a product.
#pragma once

#include <optional>

#include "linear/axes.h"
#include "linear/site.h"
#include "zellige/linear.h"

namespace zellige::linear {

// Checked inputs.
struct Norm {
  ArrayView x;
  std::optional<ArrayView> w;  // if there is one, the rows are those of x @ w
  std::optional<ArrayView> weight, bias;
  bool centres = true;  // layer norm, rather than RMS norm
  double eps = 0;

  int64_t width() const { return w ? w->shape[1] : x.shape[x.rank - 1]; }
  Shape out_shape() const;
  std::string name() const { return w ? "matmul_layer_norm" : centres ? "layer_norm" : "rms_norm"; }
};

void run(const Site& site, Norm norm, NormOutputs outputs);
// The cotangent stands in the place of `saved.out`.
void run_backward(const Site& site, const Norm& norm, const NormOutputs& saved, const NormGradientViews& gradients);

// The rest is shared by the two passes.

// Runs x @ w into float32 scratch.
Array multiply_out(const Site& site, const Norm& norm);
// Folds the leading axes of x, of the outputs, and of `other` if there is one.
void fold_rows(ArrayView& x, NormOutputs& outputs, std::optional<ArrayView>& other);

// What the kernels of either pass are traced for, besides their schedule.
struct NormTypes {
  NormTypes(const Norm& norm, const NormOutputs& outputs, int64_t width)
      : width(width),
        centres(norm.centres),
        x(norm.x),
        out(outputs.out),
        w(norm.w),
        weight(norm.weight),
        bias(norm.bias),
        mean(outputs.mean),
        rstd(outputs.rstd) {}
  bool operator==(const NormTypes&) const = default;

  int64_t width;  // kAnySize if the kernel takes rows in chunks
  bool centres;
  ArrayType x, out;
  std::optional<ArrayType> w, weight, bias, mean, rstd;
};

// While tracing: a few neighbouring rows of any array that has x's leading axes.
struct RowBlock {
  Place place;
  lang::Expr start;
  int rows;

  std::vector<lang::Index> statistic() const { return at(place, {lang::rows(start, rows)}); }
  std::vector<lang::Index> tile(const lang::Expr& col, int cols) const {
    return at(place, {lang::rows(start, rows), lang::cols(col, cols)});
  }
  // As float32, with zeros outside the array.
  lang::Expr load(const lang::Ref& array, const lang::Expr& col, int cols) const;
};

// The same blocks by number, for an index that takes several.
class RowBlocks {
 public:
  RowBlocks(const lang::Ref& x, int rows);
  lang::Expr count() const { return product_of(sizes_); }
  RowBlock operator[](const lang::Expr& number) const;

 private:
  Place sizes_;
  int rows_;
};

// A grid over all the blocks of x.
void grid_of_rows(const lang::Ref& x, int rows, const std::function<void(const RowBlock&)>& body,
                  const lang::Schedule& schedule = {});

// A piece of the weight or the bias, as float32.
lang::Expr load_columns(const lang::Ref& vector, const lang::Expr& col, int cols);

}  // namespace zellige::linear
