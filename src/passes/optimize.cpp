#include "ir/verify.h"
#include "passes/passes.h"
#include "passes/views.h"
#include "support/check.h"

namespace zellige::passes {

ir::Program optimize(const ir::Program& program, const Observer& observe, const TakesPages& takes_pages) {
  ir::Program current = program;
  const auto run = [&](std::string_view name, const auto& pass) {
    current = remove_dead_code(pass(current));
    if (observe) observe(name, current);
    try {
      ir::verify(current);
    } catch (const CompileError& error) {
      ZL_UNREACHABLE(name, " broke the IR: ", error.what());
    }
  };
  bool has_pages = false;
  ir::walk(current.body, [&](const ir::Op& op) { has_pages |= op.kind == ir::OpKind::LoadPages; });
  if (has_pages) run("gather_pages", [&](const ir::Program& before) { return gather_pages(before, takes_pages); });
  if (has_views(current)) run("gather_views", gather_views);
  run("expand", expand);
  run("simplify", simplify);
  run("narrow_integers", narrow_integers);
  run("share_and_hoist", share_and_hoist);
  run("simplify", simplify);
  run("share_and_hoist", share_and_hoist);
  return current;
}

}  // namespace zellige::passes
