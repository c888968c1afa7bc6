#include "backend/cpu/builder.h"

#include <algorithm>

#include "support/check.h"

namespace zellige::cpu {
namespace {

bool is_vector(LLVMTypeRef type) { return LLVMGetTypeKind(type) == LLVMVectorTypeKind; }
LLVMTypeRef element_of(LLVMTypeRef type) { return is_vector(type) ? LLVMGetElementType(type) : type; }
int lanes_of(LLVMTypeRef type) { return is_vector(type) ? LLVMGetVectorSize(type) : 1; }
bool holds_floats(LLVMTypeRef type) { return LLVMGetTypeKind(element_of(type)) != LLVMIntegerTypeKind; }

int bits_in_element(LLVMTypeRef type) {
  if (!holds_floats(type)) return LLVMGetIntTypeWidth(element_of(type));
  return LLVMGetTypeKind(element_of(type)) == LLVMFloatTypeKind ? 32 : 64;
}

void add_incoming(Expr phi, Expr value, LLVMBasicBlockRef from) { LLVMAddIncoming(phi.ref, &value.ref, &from, 1); }

// LLVM's builder folds an operation only if both operands are constants, and no pass that would do more is run.
Expr without_instruction(LLVMOpcode opcode, Expr a, Expr b) {
  if (!LLVMIsConstant(b.ref)) return {};
  if (LLVMIsNull(b.ref)) {
    if (opcode == LLVMMul || opcode == LLVMAnd) return b;
    if (opcode == LLVMAdd || opcode == LLVMSub || opcode == LLVMOr) return a;
  }
  return (opcode == LLVMMul && b.ref == b.like(1).ref) || (opcode == LLVMAnd && b.ref == b.like(-1).ref) ? a : Expr{};
}

Builder::LoopBody carrying_nothing(const std::function<void(Expr)>& body) {
  return [&body](Expr counter, const Exprs&) {
    body(counter);
    return Exprs{};
  };
}

}  // namespace

LLVMTypeRef Expr::element_type() const { return element_of(type()); }
int Expr::lanes() const { return lanes_of(type()); }
bool Expr::is_float() const { return holds_floats(type()); }
Expr Expr::like(int64_t value) const { return builder->constant(type(), value); }
Expr Expr::like(double value) const { return builder->float_constant(type(), value); }

Builder::Builder(LLVMModuleRef module)
    : module_(module), context_(LLVMGetModuleContext(module)), builder_(LLVMCreateBuilderInContext(context_)) {}

Expr Builder::once(const Instruction& instruction, auto build) {
  LLVMValueRef& value = in_this_block_[instruction];
  if (!value) value = build();
  return wrap(value);
}

Exprs Builder::begin_function(const std::string& name, std::vector<LLVMTypeRef> parameters, unsigned unaliased) {
  LLVMTypeRef type = LLVMFunctionType(LLVMVoidTypeInContext(context_), parameters.data(), parameters.size(), false);
  function_ = LLVMAddFunction(module_, name.c_str(), type);
  const auto mark = [&](LLVMAttributeIndex place, std::string_view attribute) {
    const unsigned kind = LLVMGetEnumAttributeKindForName(attribute.data(), attribute.size());
    LLVMAddAttributeAtIndex(function_, place, LLVMCreateEnumAttribute(context_, kind, 0));
  };
  mark(LLVMAttributeFunctionIndex, "nounwind");
  Exprs values;
  for (unsigned i = 0; i < parameters.size(); ++i) {
    if (i < unaliased) mark(i + 1, "noalias");
    values.push_back(wrap(LLVMGetParam(function_, i)));
  }
  enter(new_block());
  return values;
}

void Builder::set_function_attribute(std::string_view key, std::string_view value) {
  LLVMAddAttributeAtIndex(function_, LLVMAttributeFunctionIndex,
                          LLVMCreateStringAttribute(context_, key.data(), key.size(), value.data(), value.size()));
}

void Builder::end_function() { LLVMBuildRetVoid(raw()); }

LLVMTypeRef Builder::type_of(DType dtype, int lanes) const {
  if (dtype == DType::F32) return vector_of(LLVMFloatTypeInContext(context_), lanes);
  if (dtype == DType::F64) return vector_of(LLVMDoubleTypeInContext(context_), lanes);
  return vector_of(int_type(dtype == DType::Bool ? 1 : 8 * bytes_of(dtype)), lanes);
}

LLVMTypeRef Builder::vector_of(LLVMTypeRef element, int lanes) {
  return lanes == 1 ? element : LLVMVectorType(element, lanes);
}

Expr Builder::constant(LLVMTypeRef type, int64_t value) {
  if (holds_floats(type)) return float_constant(type, static_cast<double>(value));
  const uint64_t bits = static_cast<uint64_t>(value) & (~uint64_t{0} >> (64 - bits_in_element(type)));
  return splat(wrap(LLVMConstInt(element_of(type), bits, false)), lanes_of(type));
}

Expr Builder::float_constant(LLVMTypeRef type, double value) {
  return splat(wrap(LLVMConstReal(element_of(type), value)), lanes_of(type));
}

Expr Builder::lane_numbers(DType dtype, int lanes) {
  if (lanes == 1) return zero(dtype);
  std::vector<LLVMValueRef> numbers(lanes);
  for (int i = 0; i < lanes; ++i) numbers[i] = constant(type_of(dtype), i).ref;
  return wrap(LLVMConstVector(numbers.data(), lanes));
}

Expr Builder::binary(LLVMOpcode on_integers, LLVMOpcode on_floats, Expr a, Expr b) {
  const int lanes = std::max(a.lanes(), b.lanes());
  a = splat(a, lanes);
  b = splat(b, lanes);
  if (!a.is_float()) {
    if (const Expr result = without_instruction(on_integers, a, b)) return result;
    if (const Expr result = without_instruction(on_integers, b, a); result && on_integers != LLVMSub) return result;
  }
  const LLVMOpcode opcode = a.is_float() ? on_floats : on_integers;
  return once({opcode, a.ref, b.ref}, [&] { return LLVMBuildBinOp(raw(), opcode, a.ref, b.ref, ""); });
}

Expr Builder::compare(LLVMIntPredicate on_integers, LLVMRealPredicate on_floats, Expr a, Expr b) {
  const int lanes = std::max(a.lanes(), b.lanes());
  a = splat(a, lanes);
  b = splat(b, lanes);
  return wrap(a.is_float() ? LLVMBuildFCmp(raw(), on_floats, a.ref, b.ref, "")
                           : LLVMBuildICmp(raw(), on_integers, a.ref, b.ref, ""));
}

Expr Builder::select(Expr condition, Expr if_true, Expr if_false) {
  const int lanes = std::max({condition.lanes(), if_true.lanes(), if_false.lanes()});
  if (LLVMIsAConstantInt(condition.ref)) return splat(LLVMIsNull(condition.ref) ? if_false : if_true, lanes);
  condition = splat(condition, lanes);
  if_true = splat(if_true, lanes);
  if_false = splat(if_false, lanes);
  return wrap(LLVMBuildSelect(raw(), condition.ref, if_true.ref, if_false.ref, ""));
}

std::pair<Expr, Expr> Builder::split_constant(Expr integer) {
  if (LLVMIsConstant(integer.ref)) return {integer.like(0), integer};
  if (LLVMIsAInstruction(integer.ref) && LLVMGetInstructionOpcode(integer.ref) == LLVMAdd) {
    const Expr first = wrap(LLVMGetOperand(integer.ref, 0)), second = wrap(LLVMGetOperand(integer.ref, 1));
    if (LLVMIsConstant(second.ref)) return {first, second};
  }
  return {integer, integer.like(0)};
}

Expr Builder::negate(Expr value) {
  return value.is_float() ? wrap(LLVMBuildFNeg(raw(), value.ref, "")) : value.like(0) - value;
}

Expr Builder::multiply_add(Expr a, Expr b, Expr c) {
  const int lanes = std::max({a.lanes(), b.lanes(), c.lanes()});
  const Exprs operands = {splat(a, lanes), splat(b, lanes), splat(c, lanes)};
  return intrinsic("llvm.fmuladd", {operands[0].type()}, operands);
}

Expr Builder::cast(LLVMOpcode opcode, Expr value, LLVMTypeRef element) {
  return wrap(LLVMBuildCast(raw(), opcode, value.ref, vector_of(element, value.lanes()), ""));
}

Expr Builder::reinterpret(Expr value, LLVMTypeRef type) { return wrap(LLVMBuildBitCast(raw(), value.ref, type, "")); }

Expr Builder::resize(Expr integer, LLVMTypeRef element, bool is_signed) {
  return once({is_signed ? LLVMSExt : LLVMZExt, integer.ref, element}, [&] {
    return LLVMBuildIntCast2(raw(), integer.ref, vector_of(element, integer.lanes()), is_signed, "");
  });
}

LLVMValueRef Builder::declare(std::string_view intrinsic, std::vector<LLVMTypeRef>& overloads) {
  const unsigned id = LLVMLookupIntrinsicID(intrinsic.data(), intrinsic.size());
  ZL_ASSERT(id != 0, "this LLVM has no ", intrinsic);
  return LLVMGetIntrinsicDeclaration(module_, id, overloads.data(), overloads.size());
}

Expr Builder::intrinsic(std::string_view name, std::vector<LLVMTypeRef> overloads, const Exprs& arguments) {
  LLVMValueRef callee = declare(name, overloads);
  std::vector<LLVMValueRef> refs(arguments.size());
  std::ranges::transform(arguments, refs.begin(), &Expr::ref);
  return wrap(LLVMBuildCall2(raw(), LLVMGlobalGetValueType(callee), callee, refs.data(), refs.size(), ""));
}

Expr Builder::intrinsic_on_bits(std::string_view name, std::vector<LLVMTypeRef> overloads, Exprs arguments,
                                LLVMTypeRef result) {
  LLVMValueRef callee = declare(name, overloads);
  for (unsigned i = 0; i < arguments.size(); ++i)
    arguments[i] = reinterpret(arguments[i], LLVMTypeOf(LLVMGetParam(callee, i)));
  return reinterpret(intrinsic(name, overloads, arguments), result);
}

Expr Builder::splat(Expr value, int lanes) {
  if (value.lanes() == lanes) return value;
  LLVMValueRef blank = LLVMGetPoison(LLVMVectorType(value.type(), lanes));
  return once({LLVMShuffleVector, value.ref, blank}, [&] {
    LLVMValueRef first = LLVMBuildInsertElement(raw(), blank, value.ref, zero(DType::I32).ref, "");
    return LLVMBuildShuffleVector(raw(), first, blank, zero(DType::I32, lanes).ref, "");
  });
}

Expr Builder::lane(Expr vector, int index) {
  return vector.lanes() == 1 ? vector : wrap(LLVMBuildExtractElement(raw(), vector.ref, int64(index).ref, ""));
}

Expr Builder::shuffle(Expr a, Expr b, const std::vector<int>& picks) {
  std::vector<LLVMValueRef> mask(picks.size());
  std::ranges::transform(picks, mask.begin(), [&](int pick) { return constant(int_type(32), pick).ref; });
  return wrap(LLVMBuildShuffleVector(raw(), a.ref, b.ref, LLVMConstVector(mask.data(), mask.size()), ""));
}

Expr Builder::all(Expr mask) { return equal(reinterpret(mask, int_type(mask.lanes())), -1); }

Expr Builder::advance(Expr address, Expr offset) {
  if (offset.lanes() == 1 && LLVMIsNull(offset.ref)) return address;
  return once({LLVMGetElementPtr, address.ref, offset.ref},
              [&] { return LLVMBuildGEP2(raw(), int_type(8), address.ref, &offset.ref, 1, ""); });
}

Expr Builder::opaque(Expr value) { return wrap(LLVMBuildFreeze(raw(), value.ref, "")); }

LLVMValueRef Builder::pointer_to(LLVMTypeRef type, Expr address) {
  return LLVMBuildBitCast(raw(), address.ref, vector_of(LLVMPointerType(type, 0), address.lanes()), "");
}

Expr Builder::load(Expr address, DType dtype, int lanes) {
  if (dtype == DType::Bool) return unequal(load(address, DType::U8, lanes), 0);
  LLVMTypeRef type = type_of(dtype, lanes);
  LLVMValueRef value = LLVMBuildLoad2(raw(), type, pointer_to(type, address), "");
  LLVMSetAlignment(value, 1);  // weights that are mapped from a file may lie anywhere
  return wrap(value);
}

Expr Builder::load_where(Expr mask, Expr address, DType dtype) {
  constexpr std::string_view kLoad = "llvm.masked.load";
  const Expr blank = zero(dtype, mask.lanes()), pointer = wrap(pointer_to(blank.type(), address));
  std::vector<LLVMTypeRef> overloads = {blank.type(), pointer.type()};
  Exprs arguments = {pointer, mask, blank};
  // Before LLVM 22 the alignment is an argument.
  if (LLVMCountParams(declare(kLoad, overloads)) == 4)
    arguments.insert(arguments.begin() + 1, constant(int_type(32), bytes_of(dtype)));
  return intrinsic(kLoad, overloads, arguments);
}

Expr Builder::load_invariant(Expr address, LLVMTypeRef type) {
  constexpr std::string_view kInvariant = "invariant.load";
  return once({LLVMLoad, address.ref, type}, [&] {
    LLVMValueRef value = LLVMBuildLoad2(raw(), type, pointer_to(type, address), "");
    LLVMSetMetadata(value, LLVMGetMDKindIDInContext(context_, kInvariant.data(), kInvariant.size()),
                    LLVMMetadataAsValue(context_, LLVMMDNodeInContext2(context_, nullptr, 0)));
    return value;
  });
}

Expr Builder::gather(Expr address, Expr offsets, Expr mask, DType dtype) {
  constexpr std::string_view kGather = "llvm.masked.gather";
  const Expr blank = zero(dtype, offsets.lanes());
  const Expr pointers = wrap(pointer_to(type_of(dtype), advance(address, offsets)));
  std::vector<LLVMTypeRef> overloads = {blank.type(), pointers.type()};
  Exprs arguments = {pointers, mask, blank};
  // Before LLVM 22 the alignment is an argument.
  if (LLVMCountParams(declare(kGather, overloads)) == 4) {
    arguments.insert(arguments.begin() + 1, constant(int_type(32), 1));
  }
  return intrinsic(kGather, overloads, arguments);
}

void Builder::store(Expr address, Expr value) {
  if (value.element_type() == int_type(1)) value = resize(value, DType::U8, false);
  LLVMSetAlignment(LLVMBuildStore(raw(), value.ref, pointer_to(value.type(), address)),
                   bits_in_element(value.type()) / 8);
}

// The elements lie in two vectors of memory, which overlap by one.
Expr Builder::load_every_other(Expr address, DType dtype, int lanes) {
  std::vector<int> picks(lanes);
  for (int lane = 0; lane < lanes; ++lane) picks[lane] = 2 * lane + (2 * lane >= lanes);
  const Expr low = load(address, dtype, lanes);
  return shuffle(low, load(advance(address, int64_t{lanes - 1} * bytes_of(dtype)), dtype, lanes), picks);
}

void Builder::store_every_other(Expr address, Expr vector) {
  constexpr std::string_view kStore = "llvm.masked.store";
  const int lanes = vector.lanes(), bytes = bits_in_element(vector.type()) / 8;
  for (const int half : {0, 1}) {
    std::vector<int> picks(lanes);
    for (int lane = 0; lane < lanes; ++lane) picks[lane] = (half * lanes + lane) / 2;
    const Expr pointer = wrap(pointer_to(vector.type(), advance(address, int64_t{half} * (lanes - 1) * bytes)));
    std::vector<LLVMTypeRef> overloads = {vector.type(), pointer.type()};
    Exprs arguments = {shuffle(vector, vector, picks), pointer, equal(lane_numbers(DType::I32, lanes) & 1, half)};
    // Before LLVM 22 the alignment is an argument.
    if (LLVMCountParams(declare(kStore, overloads)) == 4)
      arguments.insert(arguments.begin() + 2, constant(int_type(32), bytes));
    intrinsic(kStore, overloads, arguments);
  }
}

void Builder::stream(Expr address, Expr vector) {
  constexpr std::string_view kNonTemporal = "nontemporal";
  LLVMValueRef store = LLVMBuildStore(raw(), vector.ref, pointer_to(vector.type(), address));
  LLVMSetAlignment(store, vector.lanes() * bits_in_element(vector.type()) / 8);
  LLVMMetadataRef one = LLVMValueAsMetadata(constant(int_type(32), 1).ref);
  LLVMSetMetadata(store, LLVMGetMDKindIDInContext(context_, kNonTemporal.data(), kNonTemporal.size()),
                  LLVMMetadataAsValue(context_, LLVMMDNodeInContext2(context_, &one, 1)));
}

Expr Builder::atomic_add(Expr address, Expr value) {
  return wrap(LLVMBuildAtomicRMW(raw(), value.is_float() ? LLVMAtomicRMWBinOpFAdd : LLVMAtomicRMWBinOpAdd,
                                 pointer_to(value.type(), address), value.ref, LLVMAtomicOrderingMonotonic, false));
}

// It looks first, since most values change nothing, and a cache line that is only read can be shared.
Expr Builder::atomic_extreme(Expr address, Expr value, bool is_max) {
  const Expr bits = value.is_float() ? bit_cast(value, DType::I32) : value;
  LLVMValueRef pointer = pointer_to(bits.type(), address);
  LLVMBasicBlockRef looking = new_block(), swapping = new_block(), done = new_block();
  LLVMBuildBr(raw(), looking);
  enter(looking);
  const Expr seen = wrap(LLVMBuildLoad2(raw(), bits.type(), pointer, ""));
  LLVMSetOrdering(seen.ref, LLVMAtomicOrderingMonotonic);
  const Expr old = value.is_float() ? bit_cast(seen, DType::F32) : seen;
  const Expr holds = is_max ? value <= old : old <= value;
  LLVMBuildCondBr(raw(), (value.is_float() ? holds | unequal(old, old) : holds).ref, done, swapping);
  enter(swapping);
  LLVMValueRef outcome = LLVMBuildAtomicCmpXchg(raw(), pointer, seen.ref, bits.ref, LLVMAtomicOrderingMonotonic,
                                                LLVMAtomicOrderingMonotonic, false);
  LLVMBuildCondBr(raw(), LLVMBuildExtractValue(raw(), outcome, 1, ""), done, looking);
  enter(done);
  return old;
}

void Builder::copy_bytes(Expr to, Expr from, Expr count) { LLVMBuildMemCpy(raw(), to.ref, 1, from.ref, 1, count.ref); }

void Builder::clear_bytes(Expr address, Expr count) {
  LLVMBuildMemSet(raw(), address.ref, zero(DType::U8).ref, count.ref, 1);
}

void Builder::prefetch(Expr address, bool is_needed_soon) {
  const Expr for_reading = zero(DType::I32), locality = for_reading.like(is_needed_soon ? 3 : 2),
             data = for_reading.like(1);
  intrinsic("llvm.prefetch", {address.type()}, {address, for_reading, locality, data});
}

Expr Builder::stack_slot(int bytes) {
  LLVMBasicBlockRef here = LLVMGetInsertBlock(raw()), entry = LLVMGetEntryBasicBlock(function_);
  LLVMPositionBuilder(raw(), entry, LLVMGetFirstInstruction(entry));
  LLVMValueRef slot = LLVMBuildAlloca(raw(), LLVMArrayType(int_type(8), bytes), "");
  LLVMSetAlignment(slot, 16);
  LLVMPositionBuilderAtEnd(raw(), here);
  return wrap(LLVMBuildBitCast(raw(), slot, address_type(), ""));
}

LLVMBasicBlockRef Builder::new_block() { return LLVMAppendBasicBlockInContext(context_, function_, ""); }

void Builder::enter(LLVMBasicBlockRef block) {
  LLVMBasicBlockRef last = LLVMGetLastBasicBlock(function_);
  if (block != last) LLVMMoveBasicBlockAfter(block, last);
  LLVMPositionBuilderAtEnd(raw(), block);
  in_this_block_.clear();
}

Expr Builder::phi(Expr value, LLVMBasicBlockRef from) {
  const Expr node = wrap(LLVMBuildPhi(raw(), value.type(), ""));
  add_incoming(node, value, from);
  return node;
}

Exprs Builder::do_while(Expr begin, Expr end, int64_t step, const Exprs& initial, const LoopBody& body) {
  LLVMBasicBlockRef before = LLVMGetInsertBlock(raw()), head = new_block();
  LLVMBuildBr(raw(), head);
  enter(head);
  const Expr counter = phi(begin, before);
  Exprs carried(initial.size());
  std::ranges::transform(initial, carried.begin(), [&](Expr value) { return phi(value, before); });
  const int number = ++loops_;
  Exprs next = body(counter, carried);
  // LLVM's loop optimiser would spend a fifth of the compile time on outer loops, where it gains nothing.
  const Expr next_counter = loops_ > number ? opaque(counter + step) : counter + step;
  LLVMBasicBlockRef latch = LLVMGetInsertBlock(raw()), after = new_block();
  add_incoming(counter, next_counter, latch);
  for (size_t i = 0; i < next.size(); ++i) add_incoming(carried[i], next[i], latch);
  LLVMBuildCondBr(raw(), unequal(next_counter, end).ref, head, after);
  enter(after);
  return next;
}

Exprs Builder::loop(Expr begin, Expr end, const Exprs& initial, const LoopBody& body) {
  return branch(
      begin < end, [&] { return do_while(begin, end, 1, initial, body); }, [&] { return initial; });
}

void Builder::loop(Expr begin, Expr end, const std::function<void(Expr)>& body) {
  loop(begin, end, {}, carrying_nothing(body));
}

void Builder::loop_at_least_once(Expr begin, Expr end, const std::function<void(Expr)>& body) {
  do_while(begin, end, 1, {}, carrying_nothing(body));
}

Exprs Builder::repeat(int64_t end, int64_t step, const Exprs& initial, const LoopBody& body) {
  ZL_ASSERT(end % step == 0);
  if (end == 0) return initial;
  return end == step ? body(int64(0), initial) : do_while(int64(0), int64(end), step, initial, body);
}

void Builder::repeat(int64_t end, int64_t step, const std::function<void(Expr)>& body) {
  repeat(end, step, {}, carrying_nothing(body));
}

Exprs Builder::repeat(Expr end, int64_t step, const Exprs& initial, const LoopBody& body) {
  if (end.is_constant()) return repeat(LLVMConstIntGetSExtValue(end.ref), step, initial, body);
  return do_while(int64(0), end, step, initial, body);
}

void Builder::repeat(Expr end, int64_t step, const std::function<void(Expr)>& body) {
  repeat(end, step, {}, carrying_nothing(body));
}

Exprs Builder::branch(Expr condition, const std::function<Exprs()>& if_true, const std::function<Exprs()>& if_false) {
  if (LLVMIsAConstantInt(condition.ref)) return LLVMIsNull(condition.ref) ? if_false() : if_true();
  LLVMBasicBlockRef true_block = new_block(), false_block = new_block(), after = new_block();
  LLVMBuildCondBr(raw(), condition.ref, true_block, false_block);
  const auto emit_arm = [&](LLVMBasicBlockRef& block, const std::function<Exprs()>& arm) {
    enter(block);
    Exprs values = arm();
    block = LLVMGetInsertBlock(raw());
    LLVMBuildBr(raw(), after);
    return values;
  };
  Exprs results = emit_arm(true_block, if_true);
  const Exprs others = emit_arm(false_block, if_false);
  enter(after);
  for (size_t i = 0; i < results.size(); ++i) {
    results[i] = phi(results[i], true_block);
    add_incoming(results[i], others[i], false_block);
  }
  return results;
}

void Builder::either(Expr condition, const std::function<void()>& if_true, const std::function<void()>& if_false) {
  const auto yielding_nothing = [](const std::function<void()>& arm) {
    return [&arm] {
      arm();
      return Exprs{};
    };
  };
  branch(condition, yielding_nothing(if_true), yielding_nothing(if_false));
}

void Builder::when(Expr condition, const std::function<void()>& body) {
  either(condition, body, [] {});
}

void Builder::while_locked(Expr lock, const std::function<void()>& body) {
  const Expr free = zero(DType::I32);
  LLVMValueRef pointer = pointer_to(free.type(), lock);
  LLVMBasicBlockRef waiting = new_block(), holding = new_block();
  LLVMBuildBr(raw(), waiting);
  enter(waiting);
  const Expr was = wrap(
      LLVMBuildAtomicRMW(raw(), LLVMAtomicRMWBinOpXchg, pointer, free.like(1).ref, LLVMAtomicOrderingAcquire, false));
  LLVMBuildCondBr(raw(), equal(was, free).ref, holding, waiting);
  enter(holding);
  body();
  LLVMSetOrdering(LLVMBuildStore(raw(), free.ref, pointer), LLVMAtomicOrderingRelease);
}

void Builder::call(const std::string& name, const Exprs& arguments, const std::function<void(const Exprs&)>& body) {
  std::vector<LLVMTypeRef> types;
  std::vector<LLVMValueRef> values;
  for (const Expr argument : arguments) {
    types.push_back(argument.type());
    values.push_back(argument.ref);
  }
  LLVMValueRef function = LLVMGetNamedFunction(module_, name.c_str());
  if (function == nullptr) {
    Builder inner(module_);
    body(inner.begin_function(name, types, 0));
    inner.end_function();
    LLVMSetLinkage(function = inner.function_, LLVMInternalLinkage);
  }
  LLVMBuildCall2(raw(), LLVMGlobalGetValueType(function), function, values.data(), values.size(), "");
}

void Builder::return_if_told(const char* word, const char* function) {
  const Expr none = zero(DType::I32);
  LLVMTypeRef signature = LLVMFunctionType(none.type(), nullptr, 0, false);
  if (!LLVMGetNamedGlobal(module_, word)) {
    LLVMAddGlobal(module_, none.type(), word);
    LLVMAddFunction(module_, function, signature);
  }
  // The weights keep the call, and the spills around it, off the usual path.
  const auto branch_rarely = [&](Expr value, LLVMBasicBlockRef if_set, LLVMBasicBlockRef otherwise) {
    constexpr std::string_view kWeights = "branch_weights", kProfile = "prof";
    LLVMMetadataRef weights[] = {LLVMMDStringInContext2(context_, kWeights.data(), kWeights.size()),
                                 LLVMValueAsMetadata(none.like(1).ref), LLVMValueAsMetadata(none.like(1 << 24).ref)};
    LLVMSetMetadata(LLVMBuildCondBr(raw(), unequal(value, none).ref, if_set, otherwise),
                    LLVMGetMDKindIDInContext(context_, kProfile.data(), kProfile.size()),
                    LLVMMetadataAsValue(context_, LLVMMDNodeInContext2(context_, weights, std::size(weights))));
  };
  LLVMBasicBlockRef asking = new_block(), leaving = new_block(), after = new_block();
  const Expr value = wrap(LLVMBuildLoad2(raw(), none.type(), LLVMGetNamedGlobal(module_, word), ""));
  LLVMSetOrdering(value.ref, LLVMAtomicOrderingMonotonic);
  branch_rarely(value, asking, after);
  enter(asking);
  LLVMValueRef answer = LLVMBuildCall2(raw(), signature, LLVMGetNamedFunction(module_, function), nullptr, 0, "");
  branch_rarely(wrap(answer), leaving, after);
  enter(leaving);
  LLVMBuildRetVoid(raw());
  enter(after);
}

}  // namespace zellige::cpu
