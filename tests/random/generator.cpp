#include "generator.h"

#include <algorithm>

namespace zellige::test {

using enum ir::OpKind;

RandomProgram Generator::generate(uint64_t seed, bool tf32) {
  Generator generator(seed);
  Dice& dice = generator.dice_;
  generator.half_ = tf32 ? DType::F32 : dice.pick({DType::BF16, DType::F16});
  for (int i = 0; i < 3; ++i) {
    generator.sides_.push_back(generator.tensor_ ? dice.pick({8, 16, 24, 32, 40, 64, 64, 64, 72, 96, 128, 128, 37, 200})
                                                 : dice.pick({1, 2, 3, 5, 8, 16, 17, 24, 33, 40, 48, 64}));
  }
  for (int& side : generator.sides_) side = tf32 ? std::min(side, 72) : side;  // or too many would not fit
  if (dice.percent(12)) generator.sides_ = {dice.pick({229, 257, 272}), dice.pick({3, 16, 24}), dice.pick({8, 40})};
  for (int grids = dice.pick({1, 1, 1, 2, 3}); grids > 0; --grids) generator.grid();
  return {generator.finish(), std::move(generator.inputs_)};
}

void Generator::grid() {
  count_ = tensor_ ? dice_.pick({1, 2, 3, 5}) : dice_.pick({0, 1, 2, 2, 3, 3, 5, 7, 7});
  fuel_ = dice_.between(4, tensor_ ? 16 : 40);
  const Value count = with_number(Sub, parameter(Type::scalar(DType::I32)), 10);
  inputs_.emplace_back(int64_t{count_ + 10});
  if (dice_.percent(10)) append({Require, {with_number(Le, count, count_), count}, {}, {.text = "{} indices"}});
  counters_ = {new_value(Type::scalar(DType::I32), count_)};
  ir::Block body = block(counters_, [&] {
    if (dice_.percent(20)) fill_scratch();
    if (dice_.percent(10)) fill_block_scratch(Type{Type::Kind::Tile, any_dtype(), {side(), side()}});
    if (dice_.percent(5)) observe(value(any_type()));
    if (tensor_) write(accumulation(Type{Type::Kind::Tile, DType::F32, {side(), side()}}));
    statements(dice_.between(!tensor_, 3));
    for (const Value left : visible()) {
      if (type(left).is_tile() && !is_used(left)) write(left);
    }
    return Values{};
  });
  const ir::GridSchedule schedule{dice_.percent(40), dice_.pick({0, 0, 0, 1, 2, 3, 4}), dice_.pick({0, 0, 1, 2, 3, 4})};
  append({Grid, {count}, {}, {.schedule = schedule}, {std::move(body)}});
  for (ArrayInfo& array : arrays_) array.role = Role::Read;
}

void Generator::statements(int count) {
  for (; count > 0; --count) {
    const auto body = [&] {
      statements(dice_.between(1, 2));
      return Values{};
    };
    if (depth() == kMaxDepth || fuel_ <= 0 || dice_.percent(80)) {
      write(value(any_type()));
    } else if (dice_.percent(50)) {
      loop({}, {}, body);
    } else {
      branch(body);
    }
  }
}

Generator::Values Generator::loop(const Values& initial, const Values& carried, const std::function<Values()>& body) {
  const DType dtype = dice_.percent(80) ? DType::I32 : DType::I64;
  Value steps = number(dtype, dice_.pick({0, 1, 2, 2, 3, 3, kMaxSteps}));
  if (dice_.percent(60)) {
    steps = with_number(Add, cast(index_scalar(), dtype), dice_.below(kMaxSteps + 1));
    steps = with_number(Mod, steps, kMaxSteps + 1);
  }
  const int first = dice_.pick({0, 0, 0, 1, -1});
  Values operands = {number(dtype, first), with_number(Add, steps, first - dice_.percent(5))};
  operands.insert(operands.end(), initial.begin(), initial.end());

  Values arguments = carried, results;
  counters_.push_back(new_value(Type::scalar(dtype), kMaxSteps + 1));
  arguments.insert(arguments.begin(), counters_.back());
  ir::Block steps_body = block(arguments, body);
  counters_.pop_back();
  for (const Value value : carried) results.push_back(new_value(type(value), bound(value)));
  append({For, operands, results, {}, {std::move(steps_body)}});
  return results;
}

Generator::Values Generator::branch(const std::function<Values()>& arm) {
  const Value condition =
      dice_.percent(30) ? value(Type::scalar(DType::Bool)) : with_number(Ne, with_number(Mod, index_scalar(), 3), 1);
  std::vector<ir::Block> arms = {block({}, arm), block({}, arm)};
  Values results;
  for (size_t i = 0; i < arms[0].yields.size(); ++i) {
    const Value first = arms[0].yields[i], second = arms[1].yields[i];
    results.push_back(new_value(type(first), std::max(bound(first), bound(second))));
  }
  append({If, {condition}, results, {}, std::move(arms)});
  return results;
}

// Several values of one type may swap places from step to step.
ir::Value Generator::carry_through_loop(const Type& type) {
  Values initial, carried;
  for (int i = dice_.between(1, 3); i > 0; --i) {
    initial.push_back(value(initial.empty() || dice_.percent(40) ? type : any_type()));
    const double limit = bound(initial.back()) <= kSmall && dice_.percent(70) ? kSmall : kWild;
    carried.push_back(new_value(this->type(initial.back()), ir::is_arithmetic(type.dtype) ? kWild : limit));
  }
  return loop(initial, carried, [&] {
    statements(dice_.percent(25));
    Values next;
    for (const Value previous : carried) {
      const Type kept = this->type(previous);
      Value update = value(kept);
      if (ir::is_arithmetic(kept.dtype) && dice_.percent(60)) {
        update = elementwise(kept.dtype == DType::Bool ? Xor : dice_.pick({Add, Sub, Max}), {previous, update});
      }
      // Taming may wrap around in a dtype without a sign.
      update = tame(update, bound(previous));
      next.push_back(bound(update) <= bound(previous) ? update : previous);
    }
    return next;
  })[0];
}

ir::Value Generator::choose_by_branch(const Type& type) {
  const std::optional<Type> second = dice_.percent(30) ? std::optional(any_type()) : std::nullopt;
  return branch([&] {
    statements(dice_.percent(15));
    return second ? Values{value(type), value(*second)} : Values{value(type)};
  })[0];
}

// Adds products to `sum`, through loops and branches. Its magnitude grows by at most what is added to `growth`.
ir::Value Generator::accumulate(Value sum, double& growth) {
  const Type tile = type(sum);
  const int choice = depth() < kMaxDepth && fuel_-- > 0 ? dice_.below(100) : 100;
  if (choice < (depth() == 1 ? 50 : 10)) {
    const Value carried = new_value(tile);
    double each = 0;
    sum = loop({sum}, {carried}, [&] {
      const Value next = accumulate(carried, each);
      statements(dice_.percent(15));
      return Values{next};
    })[0];
    growth += kMaxSteps * each;
  } else if (choice < (depth() == 1 ? 55 : 25)) {
    sum = branch([&] { return Values{dice_.percent(70) ? accumulate(sum, growth) : sum}; })[0];
  } else {
    if (dice_.percent(20)) {
      const Value signs = with_number(Rem, cast(value(narrower(tile)), DType::I32), 2);
      sum = elementwise(Mul, {sum, cast(signs, DType::F32)});
    }
    sum = dot(tile, sum, growth);
  }
  return fuel_ > 0 && dice_.percent(20) ? accumulate(sum, growth) : sum;
}

ir::Value Generator::accumulation(const Type& type) {
  const Value start = dice_.percent(60) ? broadcast(number(DType::F32, 0), type) : tame(value(type), 1 << 16);
  double growth = bound(start);
  const Value sum = accumulate(start, growth);
  bound(sum) = growth;
  return sum;
}

}  // namespace zellige::test
