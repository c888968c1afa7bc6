#include "backend/cpu/compile.h"

#include <llvm-c/Analysis.h>
#include <llvm-c/TargetMachine.h>
#include <llvm/Config/llvm-config.h>

#include <algorithm>
#include <map>

#include "backend/cpu/steps.h"
#include "support/check.h"

namespace zellige::cpu {
namespace {

std::string host_triple() { return take_message(LLVMGetDefaultTargetTriple()); }

std::string triple_of(const Target& target) {
  const std::string host = host_triple();
  const bool is_native =
      host.starts_with(target.architecture) || (host.starts_with("arm64") && target.architecture == "aarch64");
  return is_native ? host : concat(target.architecture, "-unknown-linux-gnu");
}

// Needs LLVM's lock. Each is kept for the life of the process, since it takes a millisecond to set up.
LLVMTargetMachineRef machine_for(const Target& target, LLVMCodeGenOptLevel level) {
  static auto& machines = *new std::map<std::pair<std::string_view, LLVMCodeGenOptLevel>, LLVMTargetMachineRef>;
  LLVMTargetMachineRef& machine = machines[{target.name, level}];
  if (machine) return machine;
  const std::string triple = triple_of(target);
  LLVMTargetRef architecture = nullptr;
  char* message = nullptr;
  if (LLVMGetTargetFromTriple(triple.c_str(), &architecture, &message)) {
    LLVMDisposeMessage(message);
    fail("the target '", target.name, "' is for ", target.architecture, ", and this build generates code for ",
         host_triple());
  }
  // The loader maps code and constants separately, and they may land more than 2 GiB apart.
  return machine = LLVMCreateTargetMachine(architecture, triple.c_str(), std::string(target.cpu).c_str(),
                                           std::string(target.extensions).c_str(), level, LLVMRelocStatic,
                                           LLVMCodeModelLarge);
}

LLVMCodeGenOptLevel level_for(const ir::Program& program) {
  const auto is_brief = [](const ir::Op* grid) { return grid->attributes.schedule.brief; };
  return std::ranges::any_of(ir::grids(program), is_brief) ? LLVMCodeGenLevelNone : LLVMCodeGenLevelDefault;
}

// The code is emitted as it should run, so LLVM's mid-level passes are skipped: they would triple the compile time.
class Module {
 public:
  Module(const ir::Program& program, const Target& target)
      : machine_(machine_for(target, level_for(program))),
        context_(LLVMContextCreate()),
        module_(LLVMModuleCreateWithNameInContext(program.name.c_str(), context_.get())) {
    LLVMSetTarget(module_.get(), triple_of(target).c_str());
    const Owned<LLVMTargetDataRef, LLVMDisposeTargetData> layout(LLVMCreateTargetDataLayout(machine_));
    LLVMSetModuleDataLayout(module_.get(), layout.get());
    int number = 0;
    for (const ir::Op* grid : ir::grids(program)) emit_grid(number++, GridPlan(program, *grid, target));
    char* message = nullptr;
    const bool broken = LLVMVerifyModule(module_.get(), LLVMReturnStatusAction, &message);
    const std::string reason = take_message(message);
    ZL_ASSERT(!broken, reason);
  }

  std::string text() const { return take_message(LLVMPrintModuleToString(module_.get())); }

  std::string object_file() {
    char* message = nullptr;
    LLVMMemoryBufferRef bytes = nullptr;
    if (LLVMTargetMachineEmitToMemoryBuffer(machine_, module_.get(), LLVMObjectFile, &message, &bytes)) {
      ZL_UNREACHABLE("LLVM failed: ", take_message(message));
    }
    const Owned<LLVMMemoryBufferRef, LLVMDisposeMemoryBuffer> owner(bytes);
    return {LLVMGetBufferStart(bytes), LLVMGetBufferSize(bytes)};
  }

 private:
  void emit_grid(int number, const GridPlan& plan) {
    Builder builder(module_.get());
    LLVMValueRef arena_bytes = LLVMAddGlobal(module_.get(), builder.int_type(64), arena_symbol(number).c_str());
    LLVMSetInitializer(arena_bytes, builder.int64(plan.buffers.arena_bytes).ref);
    LLVMSetGlobalConstant(arena_bytes, true);

    LLVMTypeRef address = builder.address_type();
    const Exprs parameters =
        builder.begin_function(function_symbol(number), {address, address, address, builder.type_of(DType::I32)}, 2);
    if (!plan.target.tuned_for.empty()) builder.set_function_attribute("tune-cpu", plan.target.tuned_for);
    builder.set_function_attribute("prefer-vector-width", concat(32 * plan.target.lanes));
    Context context(builder, plan, parameters[0], parameters[1], parameters[2]);
    context.set_scalar(context.program.body.arguments[0], parameters[3]);
    emit_steps(context, plan.fusion.steps);
    builder.end_function();
  }

  const std::unique_lock<std::mutex> lock_ = lock_llvm();
  LLVMTargetMachineRef machine_;
  Owned<LLVMContextRef, LLVMContextDispose> context_;
  Owned<LLVMModuleRef, LLVMDisposeModule> module_;
};

}  // namespace

std::string function_symbol(int grid) { return concat("zellige_grid_", grid); }
std::string arena_symbol(int grid) { return concat("zellige_arena_bytes_", grid); }
std::vector<ir::Value> parameters_of(const ir::Op& grid) { return ir::free_values(grid.blocks[0]); }

std::string compile(const ir::Program& program, const Target& target) { return Module(program, target).object_file(); }
std::string llvm_ir(const ir::Program& program, const Target& target) { return Module(program, target).text(); }

std::string toolchain() { return concat("LLVM ", LLVM_VERSION_STRING, " ", host_triple()); }

}  // namespace zellige::cpu
