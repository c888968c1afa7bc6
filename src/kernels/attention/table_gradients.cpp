#include "attention/table_gradients.h"

namespace zellige::attend {
namespace {

using namespace lang;

constexpr int kStretch = 256;

void for_each_run(const Ref& flat, const std::function<void(const Index&)>& body) {
  grid(tiled(flat.size(0), kStretch), [&](const TileRange& stretch) { body(cols(stretch)); });
}

struct Terms {
  Expr position, inside, values;
};

// Pairs that read the same entry along a whole side of the tile, as all do for a slope, are summed first.
Terms terms_of(const Derivative::Read& read, const Expr& counts) {
  Terms terms{constant(0, DType::I64), true, where(counts, cast(read.cotangent, DType::F32), 0.0)};
  for (int axis = 0; axis < read.table.rank(); ++axis) {
    const Expr &index = read.indices[axis], size = read.table.size(axis);
    terms.position = terms.position * size + index;
    terms.inside = terms.inside & (index >= 0) & (index < size);
  }
  if (terms.position.cols() == 1) terms.values = sum(terms.values, 1);
  if (terms.position.rows() == 1) terms.values = sum(terms.values, 0);
  return terms;
}

}  // namespace

TableGradients::TableGradients(const std::vector<int>& places) {
  for (const int place : places) tables_.push_back({place, output(DType::F32, {kAnySize})});
}

void TableGradients::clear() {
  for (const Table& table : tables_)
    for_each_run(table.gradient, [&](const Index& stretch) { table.gradient.store({stretch}, 0.0); });
}

void TableGradients::begin_measuring(const Expr& blocks) {
  largest_ = scratch(DType::F32, {tables_.size(), blocks});
  for (Table& table : tables_) {
    table.integers = scratch(DType::I64, {table.gradient.size(0)});
    for_each_run(*table.integers, [&](const Index& stretch) { table.integers->store({stretch}, 0); });
  }
}

void TableGradients::reset_block(const Expr& block) const {
  for (int number = 0; number < tables_.size(); ++number) largest_->set({number, block}, 0.0);
}

Expr TableGradients::measure(const Expr& block, const std::vector<Derivative::Read>& reads, const Expr& counts) const {
  Expr total = full(1, 1, 0.0);
  for (int number = 0; number < tables_.size(); ++number) {
    // Summed over a table's reads, so that the bound on the number of terms need not count them.
    Expr largest = full(1, 1, 0.0);
    for (const Derivative::Read& read : reads) {
      if (read.capture != tables_[number].place) continue;
      const Terms terms = terms_of(read, counts);
      const Expr sizes = where(terms.inside, abs(terms.values), 0.0);
      largest = largest + max(max(where(isfinite(sizes), sizes, 0.0), 1), 0);
      total = total + sum(sum(sizes, 1), 0);
    }
    largest_->store({number, block}, maximum(largest_->load({number, block}), largest));
  }
  return !isfinite(total);
}

void TableGradients::end_measuring(const std::function<Expr()>& terms) {
  units_ = scratch(DType::F64, {tables_.size()});
  grid(tables_.size(), [&](const Expr& number) {
    Var largest(full(1, kStretch, 0.0));
    loop(0, ceil_div(largest_->size(1), kStretch), [&](const Expr& step) {
      largest = maximum(largest, whole(largest_->load({number, cols(step * kStretch, kStretch)})));
    });
    units_->store({number}, cast(max(largest, 1), DType::F64) * terms() * 0x1p-62);
  });
}

void TableGradients::add(const std::vector<Derivative::Read>& reads, const Expr& counts) const {
  for (int number = 0; number < tables_.size(); ++number) {
    const Table& table = tables_[number];
    for (const Derivative::Read& read : reads) {
      if (read.capture != table.place) continue;
      const Terms terms = terms_of(read, counts);
      const Expr matters = terms.inside & (terms.values != 0.0);
      if (table.integers) {
        const Expr in_units = cast(terms.values, DType::F64) * (1.0 / units_->at({number}));
        table.integers->add_at({terms.position}, cast(floor(in_units + 0.5), DType::I64),
                               matters & isfinite(terms.values));
      } else {
        table.gradient.add_at({terms.position}, terms.values, matters);
      }
    }
  }
}

void TableGradients::add_non_finite(const std::vector<Derivative::Read>& reads, const Expr& counts) const {
  for (const Table& table : tables_) {
    for (const Derivative::Read& read : reads) {
      if (read.capture != table.place) continue;
      const Terms terms = terms_of(read, counts);
      table.gradient.add_at({terms.position}, terms.values, terms.inside & !isfinite(terms.values));
    }
  }
}

void TableGradients::finish() const {
  for (int number = 0; number < tables_.size() && units_; ++number) {
    const Table& table = tables_[number];
    for_each_run(table.gradient, [&](const Index& stretch) {
      table.gradient.store({stretch}, table.integers->load({stretch}) * units_->at({number}));
    });
  }
}

}  // namespace zellige::attend
