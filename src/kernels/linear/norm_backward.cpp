// With n = (x - mean) * rstd and g = dy * weight:
//
//   dx = (g - average(g) - n * average(g * n)) * rstd      dweight = sum over rows of dy * n      dbias = that of dy
//
// Each index of the main grid takes a fixed group of rows, and leaves its own sums for a last grid to add up, so no sum
// depends on which thread ran first. Rows too wide to hold get their two averages from a grid before it.
#include "linear/norm.h"
#include "linear/product.h"

namespace zellige::linear {
namespace {

using namespace lang;

constexpr int kMinBlocksInGroup = 4;  // a group's sums cost about as much as one block does
constexpr int kGroupsAtOnce = 16, kColumnsAtOnce = 128;

struct GradientTypes {
  std::optional<ArrayType> x, weight, bias;
  bool operator==(const GradientTypes&) const = default;
};

class Backward {
 public:
  Backward(const NormTypes& norm, const GradientTypes& gradients, const NormSchedule& schedule)
      : schedule_(schedule),
        pinned_(norm.width),
        cols_(schedule.chunk > 0 ? schedule.chunk : static_cast<int>(pinned_)),
        x_(input_like("x", norm.x, pinned_)),
        weight_(optional_input("weight", norm.weight, pinned_)),
        dy_(input_like("dy", norm.out, pinned_)),
        mean_(optional_input("mean", norm.mean)),
        rstd_(input_like("rstd", *norm.rstd)),
        dx_(optional_output("dx", gradients.x, pinned_)),
        totals_{optional_output("dweight", gradients.weight, pinned_),
                optional_output("dbias", gradients.bias, pinned_)},
        width_(x_.size(x_.rank() - 1)),
        blocks_(x_, schedule.rows) {}

  void trace() const {
    const bool has_totals = totals_[0] || totals_[1];
    const Expr in_group = has_totals ? maximum(ceil_div(blocks_.count(), schedule_.groups), kMinBlocksInGroup) : 1;
    const Expr groups = ceil_div(blocks_.count(), in_group);
    const std::optional<Ref> averages = dx_ && schedule_.chunk > 0 ? std::optional(find_averages()) : std::nullopt;
    const std::optional<Ref> partial =
        has_totals ? std::optional(scratch(DType::F32, {2, groups, width_})) : std::nullopt;

    const auto one_group = [&](const std::vector<TileRange>& at) {
      const Expr group = at[0].start, first = group * in_group, col = at[1].start;
      Var dweight(full(1, cols_, 0.0F)), dbias(full(1, cols_, 0.0F));
      const auto down = [](const Expr& tile) { return tile.rows() == 1 ? tile : sum(tile, 0); };
      loop(first, minimum(first + in_group, blocks_.count()), [&](const Expr& number) {
        const RowBlock block = blocks_[number];
        const Terms terms = load_terms(block, col);
        dweight += down(terms.dy * terms.n);
        dbias += down(terms.dy);
        if (dx_) store_dx(block, col, terms, averages ? load_averages(*averages, number) : averages_of(terms));
      });
      if (totals_[0]) partial->store({0, group, cols(col, cols_)}, dweight);
      if (totals_[1]) partial->store({1, group, cols(col, cols_)}, dbias);
    };
    grid({tiled(groups, 1), tiled(schedule_.chunk > 0 ? width_ : Expr(cols_), cols_)}, one_group, schedule_.grid);
    if (partial) add_up(*partial, groups);
  }

 private:
  // Outside the arrays, dy and g are zero.
  struct Terms {
    Expr rstd, dy, n, g;
  };
  struct Averages {
    Expr g, g_n;
  };

  Terms load_terms(const RowBlock& block, const Expr& col) const {
    const Expr rstd = whole(rstd_.load(block.statistic()));
    const Expr x = block.load(x_, col, cols_), dy = block.load(dy_, col, cols_);
    const std::optional<Expr> weight = weight_ ? std::optional(load_columns(*weight_, col, cols_)) : std::nullopt;
    Expr n = (mean_ ? x - whole(mean_->load(block.statistic())) : x) * rstd;
    // Past the end of a row that may overflow, and infinity times zero is NaN.
    if (mean_ && schedule_.chunk > 0)
      n = where(cast(col_indices(cols_), DType::I32) < cast(width_ - col, DType::I32), n, 0);
    return {rstd, dy, n, weight ? dy * *weight : dy};
  }

  // For a chunk, its share of them.
  Averages averages_of(const Terms& terms) const {
    const Expr count = cast(width_, DType::F32), g = sum(terms.g, 1), g_n = sum(terms.g * terms.n, 1);
    return {g / count, g_n / count};
  }

  Ref find_averages() const {
    const Ref averages = scratch(DType::F32, {blocks_.count(), 2, schedule_.rows});
    const auto one_block = [&](const Expr& number) {
      Var g(full(schedule_.rows, 1, 0.0F)), g_n(full(schedule_.rows, 1, 0.0F));
      const RowBlock block = blocks_[number];
      loop(tiled(width_, cols_), [&](const TileRange& columns) {
        const Averages share = averages_of(load_terms(block, columns.start));
        g += share.g;
        g_n += share.g_n;
      });
      if (mean_) averages.store({number, 0, rows(0, schedule_.rows)}, g);
      averages.store({number, 1, rows(0, schedule_.rows)}, g_n);
    };
    grid(blocks_.count(), one_block, schedule_.grid);
    return averages;
  }

  Averages load_averages(const Ref& averages, const Expr& number) const {
    const auto load = [&](int which) { return whole(averages.load({number, which, rows(0, schedule_.rows)})); };
    return {load(0), load(1)};
  }

  void store_dx(const RowBlock& block, const Expr& col, const Terms& terms, const Averages& averages) const {
    const Expr g = mean_ ? terms.g - averages.g : terms.g;
    dx_->store(block.tile(col, cols_), fma(terms.n, -averages.g_n, g) * terms.rstd);
  }

  void add_up(const Ref& partial, const Expr& groups) const {
    grid(tiled(width_, kColumnsAtOnce), [&](const TileRange& range) {
      const Index columns = cols(range.start, kColumnsAtOnce);
      for (const int which : {0, 1}) {
        if (!totals_[which]) continue;
        Var total(full(1, kColumnsAtOnce, 0.0F));
        loop(tiled(groups, kGroupsAtOnce), [&](const TileRange& some) {
          total += sum(whole(partial.load({which, rows(some.start, kGroupsAtOnce), columns})), 0);
        });
        totals_[which]->store({columns}, total);
      }
    });
  }

  const NormSchedule& schedule_;
  const int64_t pinned_;
  const int cols_;
  const Ref x_;
  const std::optional<Ref> weight_;
  const Ref dy_;
  const std::optional<Ref> mean_;
  const Ref rstd_;
  const std::optional<Ref> dx_;
  const std::optional<Ref> totals_[2];  // the gradients of weight and bias
  const Expr width_;
  const RowBlocks blocks_;
};

void trace_backward(const NormTypes& norm, const GradientTypes& gradients, const NormSchedule& schedule) {
  Backward(norm, gradients, schedule).trace();
}

void run_for_rows(const Site& site, Norm norm, NormOutputs saved, NormGradientViews gradients) {
  const int64_t width = norm.width();
  if (width == 0 || !(gradients.x || gradients.weight || gradients.bias)) return;
  norm.bias.reset();
  fold_rows(norm.x, saved, gradients.x);
  const NormSchedule schedule = site.schedule_for(NormShape{norm.x.size() / width, width, norm.x.dtype, true});
  const NormTypes types(norm, saved, schedule.chunk > 0 ? kAnySize : width);
  NamedArguments arguments(8);
  arguments.add("x", norm.x).add("weight", norm.weight).add("dy", saved.out);
  arguments.add("mean", saved.mean).add("rstd", saved.rstd);
  arguments.add("dx", gradients.x).add("dweight", gradients.weight).add("dbias", gradients.bias);
  site.run(cached_kernel(norm.name() + "_backward", trace_backward, types,
                         GradientTypes{gradients.x, gradients.weight, gradients.bias}, schedule),
           arguments);
}

}  // namespace

void run_backward(const Site& site, const Norm& norm, const NormOutputs& saved, const NormGradientViews& gradients) {
  if (!norm.w) return run_for_rows(site, norm, saved, gradients);
  const Array product = multiply_out(site, norm);
  // In the factors' dtype, which tensor cores need.
  const DType dtype = norm.x.dtype == norm.w->dtype && !site.is_cpu() ? norm.x.dtype : DType::F32;
  std::optional<Array> dproduct;
  if (gradients.x || gradients.w) dproduct = site.scratch(dtype, norm.out_shape());
  run_for_rows(site, {product, {}, norm.weight}, saved, {dproduct, {}, gradients.weight, gradients.bias});
  if (!dproduct) return;
  const auto matrices = [rank = std::max(norm.x.rank, 2)](const std::optional<ArrayView>& array) {
    return array ? std::optional(with_rank(*array, rank)) : std::nullopt;
  };
  run_backward(site, Product{*matrices(dproduct), *matrices(norm.x), *matrices(norm.w)}, matrices(gradients.x),
               matrices(gradients.w));
}

}  // namespace zellige::linear
