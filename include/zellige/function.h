// Scalar functions: masks and score changes. One is traced once, on scalars, and inlined into kernels over whole tiles.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "zellige/array.h"
#include "zellige/language.h"

namespace zellige::lang {

inline constexpr int kMaxTables = 64;  // in one function

// An array that a function reads. A negative index counts from the end. One beyond either end must not affect a result
// of attention, which refuses it or, on a GPU, gives NaN. In a kernel of your own it reads zero.
class Table {
 public:
  // The array must outlive the functions that read it, and is read afresh by each call.
  explicit Table(const ArrayView& array) : array_(array, nullptr) {}
  // The functions share the array's ownership.
  explicit Table(Array array) : array_(std::move(array)) {}

  const Array& array() const { return array_; }
  Expr at(const std::vector<Expr>& indices) const;
  Expr operator()(const auto&... indices) const { return at({Expr(indices)...}); }
  // For indices that are known to lie inside. It compiles faster, and a negative one reads zero.
  Expr gather(const std::vector<Expr>& indices) const;
  // For a table of integers with one axis more than the indices, along which it lists blocks of `size` positions:
  // whether that list holds `position // size`. An entry of -1 is unused.
  Expr lists(const std::vector<Expr>& indices, const Expr& position, int64_t size) const;

 private:
  Array array_;
};

// What a function captures is an argument of the kernels that it is inlined into, so new values compile nothing: its
// tables, its floats, and the integers that it only adds, compares or selects.
class Function {
 public:
  using Body = std::function<Expr(const std::vector<Expr>& parameters)>;
  static Function trace(const std::vector<DType>& parameters, const Body& body);
  // The function that has this `text` and these captures. Throws CompileError if they do not fit each other.
  static Function parse(std::string_view text, const std::vector<std::variant<Array, int64_t, double>>& captures);

  // Inlines it into the function being traced.
  Expr operator()(const std::vector<Expr>& arguments) const;

  DType result_dtype() const;
  bool reads(int parameter) const;
  size_t operations() const;
  // Its IR. Functions with the same text differ only in what they capture.
  const std::string& text() const;
  // To be passed where the kernel declared its Captures.
  const std::vector<Argument>& captures() const;

  // The capture at that place, with its ownership, unless it is a number.
  std::optional<Array> table_at(int place) const;
  // Where this view stands among the captures, if the function reads it.
  std::optional<int> place_of(const ArrayView& table) const;

  // The same function over other tables.
  Function with_tables(const std::function<Array(const Array&)>& replace) const;

 private:
  friend class Tracer;
  struct Data;
  explicit Function(std::shared_ptr<const Data> data) : data_(std::move(data)) {}
  std::shared_ptr<const Data> data_;
};

// A function without what it captures: all that a kernel which inlines it depends on. Among the options of a
// cached_kernel, it keeps no table alive.
class FunctionCode {
 public:
  FunctionCode(const Function& function) : text_(function.text()), captures_(function.captures().size()) {}
  bool operator==(const FunctionCode&) const = default;

  // With empty tables, and zeros for numbers.
  Function function() const;

 private:
  std::string text_;
  size_t captures_;
};

// A function inside a kernel. Constructing it declares a kernel parameter for each of the function's captures.
class Captures {
 public:
  explicit Captures(const Function& function);
  explicit Captures(const FunctionCode& code) : Captures(code.function()) {}

  // Applies the function elementwise.
  Expr operator()(const std::vector<Expr>& arguments) const;

 private:
  friend class Derivative;
  friend class RangeFunction;
  Function function_;
  std::vector<std::variant<Ref, Expr>> captures_;
};

// A function with a float result, applied elementwise in a kernel so that it can then be differentiated.
class Derivative {
 public:
  Derivative(const Captures& function, const std::vector<Expr>& arguments);

  const Expr& value() const { return value_; }

  // One read of a float table: each element of `cotangent` belongs to the entry at its `indices`, if there is one.
  struct Read {
    int capture;
    Ref table;
    std::vector<Expr> indices;
    Expr cotangent;
  };
  // Nothing is summed over the axes along which an argument was broadcast.
  struct Cotangents {
    std::vector<std::optional<Expr>> parameters;  // none where the value does not move with the parameter
    std::vector<Read> reads;
  };
  Cotangents pull_back(const Expr& cotangent) const;

 private:
  struct Data;
  std::shared_ptr<const Data> data_;
  Expr value_;
};

// Both ends are included. They are int64, with 0 and 1 for a bool.
struct Interval {
  Expr low, high;
};

// A function with an integer or bool result, over intervals: its result bounds the function's for all arguments within
// the given ones. The bounds may be loose.
class RangeFunction {
 public:
  // Construct it outside any grid: it adds grids that take the minimum and maximum of each stretch of the tables. Only
  // the `varying` parameters may be given intervals of more than one value.
  RangeFunction(const Captures& function, const std::vector<int>& varying);
  // For a search along a long axis, in which a call's cost does not grow with the intervals of the `wide` parameters.
  // Those are among the varying ones, and move together. It adds no grid, but declares the kernel's next parameters,
  // which take what `summarise` gives for the same lists.
  RangeFunction(const Captures& function, const std::vector<int>& varying, const std::vector<int>& wide);
  // The function's tables are on `device`. The arrays are for one call, as those of scratch_array are.
  static std::vector<Array> summarise(const Function& function, const std::vector<int>& varying,
                                      const std::vector<int>& wide, Device device, const Stream& stream);

  Interval operator()(const std::vector<Interval>& arguments) const { return look_ahead(arguments).bounds; }

  struct Outlook {
    Interval bounds;
    // If the bounds say that a bool is false: it stays so for this many further values of the wide parameters.
    Expr stays_false;
  };
  Outlook look_ahead(const std::vector<Interval>& arguments) const;

 private:
  struct Data;
  std::shared_ptr<const Data> data_;
};

}  // namespace zellige::lang
