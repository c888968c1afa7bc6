// What the compiler can find out about a scalar function without running a kernel.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "zellige/function.h"

namespace zellige::analysis {

// Proofs that reads stay inside their tables.
//
// Bounds on i and on j say nothing about t[i - j] under a mask that keeps i - j from 0 to 127. So the difference of one
// pair of parameters has bounds of its own, which the mask supplies.

// Both ends are included.
struct Bounds {
  int64_t low = INT64_MIN;
  int64_t high = INT64_MAX;

  bool is_point() const { return low == high; }
  bool within(int64_t lowest, int64_t highest) const { return low >= lowest && high <= highest; }
};

struct Domain {
  std::span<const Bounds> parameters;  // those past the last are bools
  int minuend, subtrahend;             // two of them
  Bounds difference;
};

// If an index comes from a small table on the host, it reads that table.
bool stays_inside(const lang::Function& function, const Domain& domain);
// Tries harder, for an index such as T5's bucket, which takes a logarithm in one branch: it bounds floats too, and
// halves the difference's range until each part is proved. It reads no entries, and remembers its answers.
bool stays_inside_by_parts(const lang::Function& function, const Domain& domain);
// Bounds on the difference wherever a function with a bool result is true. They cross if it never is.
Bounds difference_where_true(const lang::Function& function, const Domain& domain);

// Stray reads.
//
// A read strays if its index lies beyond either end of the table. It then gives zero. These results do not depend on
// it:
//
//   where(x < 8, t[x], 0)         the branch is not taken
//   (j <= i) & (t[i - j] > 0)     the other operand decides; likewise for |
//   t[x] * (x < 8)                the factor is a false bool
//   t[x] + where(c, 0, -inf)      the other term hides the pair

// A function with the same parameters and captures, which is true where the result depends on a stray read.
lang::Function depends_on_stray(const lang::Function& function);
// Likewise, the float result with NaN in those places.
lang::Function with_nan_for_strays(const lang::Function& function);

// An argument on the host: a double for a float parameter. None stands for an unknown one, as the entries of a table on
// a device are.
using Number = std::optional<std::variant<int64_t, double>>;
using Point = std::span<const Number>;

// Whether a function with a bool result is known to be true.
bool is_true_at(const lang::Function& function, Point point);
// The stray read that the result depends on, as in "index 9 along axis 0 of the table int32[8] on cpu".
std::string describe_stray(const lang::Function& function, Point point);

// Lists of blocks (Table::lists).

// The same function, in which a list strays if it names a block that does not start below `length`. Without this, only
// an entry below -1 does. Lists that have been given a length keep it.
lang::Function with_list_length(const lang::Function& function, int64_t length);

struct ListRead {
  ArrayView table;
  int64_t size;  // of the blocks that it names
};
std::vector<ListRead> list_reads(const lang::Function& function);

// Tables that are indexed by a bare parameter, as in `ids[b, i]`, and so can be cut along that axis.

// For each axis of the table that is captured at `place`: the parameter that every read gives as its index, or -1.
// The parameters are taken to be from 0 to 2^31 - 1.
std::vector<int> direct_indices(const lang::Function& function, int place);
// Inlines the function over other tables, one for each capture, of which only those of arrays matter. Along an axis
// whose size differs, which must have a direct index, a table is read at the `local` arguments.
lang::Expr inline_over_parts(const lang::Function& function, const std::vector<Array>& parts,
                             const std::vector<lang::Expr>& arguments, const std::vector<lang::Expr>& local);

// Keys to sort by.
//
// A function of a row's position and a column's may read them through a table or a remainder, as `ids[i] == ids[j]`
// and `(i - j) % 4 == 0` do. Sorting each side by what is read brings equal results together.

// Names one of the values that a function computes on the way to its result.
enum class Term : int32_t {};

struct SideKey {
  int side;                  // 0 or 1
  lang::Function function;   // int64, over the same parameters; it reads only its own side's position
  std::string description;   // such as "a table"
  std::optional<Term> term;  // the integer or bool that it equals, if any
  DType term_dtype = DType::I64;
};

struct FoundKeys {
  std::vector<SideKey> keys;
  std::vector<std::vector<int>> candidates;  // places of keys that meet in one operation, and so go together
};

// Finds the first `most`. `sides` lists the parameters that hold each side's position.
FoundKeys find_sort_keys(const lang::Function& function, const std::array<std::vector<int>, 2>& sides, int most);

// Inlines `function` into the one that is being traced, with `known` values, of their terms' dtypes, in their place.
lang::Expr inline_knowing(const lang::Function& function, const std::vector<lang::Expr>& arguments,
                          const std::map<Term, lang::Expr>& known);

}  // namespace zellige::analysis
