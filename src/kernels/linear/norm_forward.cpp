// The variance is summed from centred values, so data far from zero loses nothing to cancellation. The mean that
// centres them is itself rounded, so what they still have of a mean is measured, and taken off too.
#include "linear/norm.h"
#include "linear/product.h"

namespace zellige::linear {
namespace {

using namespace lang;

class Forward {
 public:
  explicit Forward(const NormTypes& norm)
      : centres_(norm.centres),
        x_(input_like("x", norm.x, norm.w ? kAnySize : norm.width)),
        w_(optional_input("w", norm.w, norm.width)),
        weight_(optional_input("weight", norm.weight, norm.width)),
        bias_(optional_input("bias", norm.bias, norm.width)),
        out_(output_like("out", norm.out, norm.width)),
        mean_(optional_output("mean", norm.mean)),
        rstd_(optional_output("rstd", norm.rstd)),
        eps_(parameter("eps", DType::F32)),
        width_(out_.size(out_.rank() - 1)) {}

  void trace(const NormSchedule& schedule, int width) const {
    const auto one_block = [&](const RowBlock& block) {
      schedule.chunk > 0 ? normalise_in_chunks(block, schedule.chunk) : normalise(block, block.load(x_, 0, width));
    };
    grid_of_rows(x_, schedule.rows, one_block, schedule.grid);
  }

  void trace(const ProductSchedule& schedule) const {
    const auto one_block = [&](const RowBlock& block) {
      Var product(full(schedule.rows, schedule.cols, 0.0F));
      add_product(product, {x_, block.place, block.start}, {*w_, {}, 0}, schedule.depth);
      normalise(block, product);
    };
    grid_of_rows(x_, schedule.rows, one_block, schedule.grid);
  }

 private:
  void normalise(const RowBlock& block, const Expr& tile) const {
    const double count = tile.cols();
    const auto average = [&](const Expr& values) { return sum(values, 1) / count; };
    if (!centres_) return store(block, 0, tile * store_statistics(block, 0.0, average(tile * tile)));
    const Expr rough = average(tile), centred = tile - rough;
    if (out_.dtype() != DType::F32)  // whose rounding hides the rest
      return store(block, 0, centred * store_statistics(block, rough, average(centred * centred)));
    const Expr total = sum(centred, 1), squares = sum(centred * centred, 1);
    const Expr rest = total / count, variance = maximum(squares / count - rest * rest, 0);
    const Expr rstd = store_statistics(block, rough + rest, variance);
    store(block, 0, (centred - rest) * rstd);
  }

  // The first chunk gives the rough mean. Each chunk's squares are about its own mean, and merge by Chan's formula.
  void normalise_in_chunks(const RowBlock& block, int chunk) const {
    const Expr zeros = full(block.rows, 1, 0.0F);
    const auto count_from = [&](const Expr& col) { return cast(clamp(width_ - col, 1, chunk), DType::F32); };
    const Expr rough = centres_ ? sum(block.load(x_, 0, chunk), 1) / count_from(0) : zeros;
    Var rest(zeros), squares(zeros);
    loop(tiled(width_, chunk), [&](const TileRange& columns) {
      const Expr col = columns.start, tile = block.load(x_, col, chunk);
      if (!centres_) {
        squares += sum(tile * tile, 1);
        return;
      }
      const Expr inside = cast(col_indices(chunk), DType::I32) < cast(width_ - col, DType::I32);
      const Expr count = count_from(col), before = cast(col, DType::F32), share = count / (before + count);
      const Expr shifted = where(inside, tile - rough, 0), own = sum(shifted, 1) / count;
      const Expr centred = where(inside, shifted - own, 0), gap = own - rest;
      squares += sum(centred * centred, 1) + gap * (gap * (before * share));
      rest += gap * share;
    });
    const Expr rstd = store_statistics(block, rough + rest, squares / cast(maximum(width_, 1), DType::F32));
    loop(tiled(width_, chunk), [&](const TileRange& columns) {
      const Expr tile = block.load(x_, columns.start, chunk);
      store(block, columns.start, (centres_ ? tile - rough - rest : tile) * rstd);
    });
  }

  // Returns rstd.
  Expr store_statistics(const RowBlock& block, const Expr& mean, const Expr& variance) const {
    const Expr rstd = 1.0 / sqrt(variance + eps_);
    if (mean_) mean_->store(block.statistic(), mean);
    if (rstd_) rstd_->store(block.statistic(), rstd);
    return rstd;
  }

  void store(const RowBlock& block, const Expr& col, Expr tile) const {
    const auto piece = [&](const Ref& vector) { return load_columns(vector, col, tile.cols()); };
    if (weight_ && bias_) {
      const Expr weight = piece(*weight_);
      tile = fma(tile, weight, piece(*bias_));
    } else if (weight_ || bias_) {
      tile = weight_ ? tile * piece(*weight_) : tile + piece(*bias_);
    }
    out_.store(block.tile(col, tile.cols()), tile);
  }

  const bool centres_;
  const Ref x_;
  const std::optional<Ref> w_, weight_, bias_;
  const Ref out_;
  const std::optional<Ref> mean_, rstd_;
  const Expr eps_, width_;
};

void trace_rows(const NormTypes& norm, const NormSchedule& schedule) {
  Forward(norm).trace(schedule, static_cast<int>(norm.width));
}

void trace_fused(const NormTypes& norm, const ProductSchedule& schedule) { Forward(norm).trace(schedule); }

}  // namespace

void run(const Site& site, Norm norm, NormOutputs outputs) {
  std::optional<ArrayView> nothing;
  fold_rows(norm.x, outputs, nothing);
  int64_t rows = 1;
  for (int axis = 0; axis < norm.x.rank - 1; ++axis) rows *= norm.x.shape[axis];
  if (rows == 0) return;
  const int64_t width = norm.width();
  const auto launch = [&](const auto& trace, const auto& schedule, int64_t pinned) {
    NamedArguments arguments(8);
    arguments.add("x", norm.x).add("w", norm.w).add("weight", norm.weight).add("bias", norm.bias);
    arguments.add("out", outputs.out).add("mean", outputs.mean).add("rstd", outputs.rstd).add("eps", norm.eps);
    site.run(cached_kernel(norm.name(), trace, NormTypes(norm, outputs, pinned), schedule), arguments);
  };

  Array product;
  if (norm.w) {
    const int64_t m = norm.x.shape[norm.x.rank - 2], k = norm.w->shape[0];
    const ProductShape shape{rows / m, m, width, k, norm.x.dtype, norm.w->dtype, outputs.out.dtype};
    if (const std::optional<ProductSchedule> fused = site.fused_schedule_for(shape))
      return launch(trace_fused, *fused, width);
    norm.x = product = multiply_out(site, norm);
    norm.w.reset();
  }
  const NormSchedule schedule = site.schedule_for(NormShape{rows, width, norm.x.dtype, false});
  launch(trace_rows, schedule, schedule.chunk > 0 ? kAnySize : width);
}

}  // namespace zellige::linear
