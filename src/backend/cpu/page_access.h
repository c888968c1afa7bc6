// Loads through pages. Once a grid is oriented, their rows run through the pages and are dense.
#pragma once

#include <functional>

#include "backend/cpu/context.h"

namespace zellige::cpu {

// Finds the rows of a `load_pages`, given what `scalar` says its indices are.
class PagedRows {
 public:
  PagedRows(const Context& context, const ir::Op& op, const std::function<Expr(ir::Value)>& scalar);

  struct Row {
    Expr address;  // of its first column, even if that is outside the array
    Expr is_live;  // if not, the address is anything
  };
  Row find(Expr row) const;

  Expr corner() const { return corner_; }  // where the first slot of the first page would have it
  Expr first_slot() const;
  // The live columns of a live row.
  Expr first_col() const { return first_col_; }
  Expr end_col() const { return end_col_; }

 private:
  const Context& context_;
  const ir::PagedAccess access_;
  int64_t slots_;
  Expr start_, valid_rows_, first_col_, end_col_;
  Expr corner_, is_inside_;         // on the axes other than the pages and the slots
  Expr entries_, table_is_inside_;  // the table's row
};

// Whether the tile is read where it lies, when that is inside one page.
bool may_stay_in_page(const GridPlan& plan, const ir::Op& op);

void emit_load_pages(Context& context, const ir::Op& op);

}  // namespace zellige::cpu
