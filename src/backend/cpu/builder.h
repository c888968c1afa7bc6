// A thin layer over LLVM's instruction builder, so that the code which emits a formula reads like the formula.
//
// Every address is an i8*, cast just before it is used, which suits LLVM with typed pointers and without.
#pragma once

#include <llvm-c/Core.h>

#include <concepts>
#include <cstdint>
#include <functional>
#include <map>
#include <string_view>
#include <tuple>
#include <vector>

#include "backend/cpu/llvm_support.h"
#include "zellige/dtype.h"

namespace zellige::cpu {

class Builder;

// A scalar or a vector in the generated code.
struct Expr {
  Builder* builder = nullptr;
  LLVMValueRef ref = nullptr;

  explicit operator bool() const { return ref != nullptr; }
  LLVMTypeRef type() const { return LLVMTypeOf(ref); }
  LLVMTypeRef element_type() const;
  int lanes() const;  // 1 for a scalar
  bool is_float() const;
  bool is_constant() const { return LLVMIsConstant(ref); }
  // A constant of this one's type.
  Expr like(int64_t value) const;
  Expr like(int value) const { return like(int64_t{value}); }
  Expr like(double value) const;
  Expr like(Expr other) const { return other; }
};

using Exprs = std::vector<Expr>;

class Builder {
 public:
  explicit Builder(LLVMModuleRef module);

  // Starts an exported function that returns nothing, and gives its parameters. The first `unaliased` of them are
  // addresses of memory that nothing else reaches.
  Exprs begin_function(const std::string& name, std::vector<LLVMTypeRef> parameters, unsigned unaliased);
  void set_function_attribute(std::string_view key, std::string_view value);
  void end_function();

  // Types. In registers a bool is an i1, and a 16-bit float is its bits.
  LLVMTypeRef type_of(DType dtype, int lanes = 1) const;
  LLVMTypeRef int_type(int bits) const { return LLVMIntTypeInContext(context_, bits); }
  LLVMTypeRef half_type() const { return LLVMHalfTypeInContext(context_); }
  LLVMTypeRef address_type() const { return LLVMPointerType(int_type(8), 0); }
  static LLVMTypeRef vector_of(LLVMTypeRef element, int lanes);  // the element itself for one lane

  // Constants.
  Expr constant(LLVMTypeRef type, int64_t value);
  Expr float_constant(LLVMTypeRef type, double value);
  Expr int64(int64_t value) { return constant(int_type(64), value); }
  Expr zero(DType dtype, int lanes = 1) { return {this, LLVMConstNull(type_of(dtype, lanes))}; }
  Expr lane_numbers(DType dtype, int lanes);

  // Arithmetic. A scalar operand is repeated to match a vector; `binary` and `compare` choose by the operands' type.
  Expr binary(LLVMOpcode on_integers, LLVMOpcode on_floats, Expr a, Expr b);
  Expr binary(LLVMOpcode opcode, Expr a, Expr b) { return binary(opcode, opcode, a, b); }
  Expr compare(LLVMIntPredicate on_integers, LLVMRealPredicate on_floats, Expr a, Expr b);
  Expr select(Expr condition, Expr if_true, Expr if_false);
  std::pair<Expr, Expr> split_constant(Expr integer);  // into two terms, of which the second is a constant
  Expr negate(Expr value);
  Expr multiply_add(Expr a, Expr b, Expr c);  // fused where the target can
  Expr cast(LLVMOpcode opcode, Expr value, LLVMTypeRef element);
  Expr bit_cast(Expr value, DType dtype) { return cast(LLVMBitCast, value, type_of(dtype)); }
  Expr reinterpret(Expr value, LLVMTypeRef type);  // which may have other lanes
  Expr resize(Expr integer, LLVMTypeRef element, bool is_signed = true);
  Expr resize(Expr integer, DType dtype, bool is_signed = true) { return resize(integer, type_of(dtype), is_signed); }
  // `overloads` are the types that LLVM appends to the intrinsic's name.
  Expr intrinsic(std::string_view name, std::vector<LLVMTypeRef> overloads, const Exprs& arguments);
  // The same for one whose types differ between versions of LLVM: only the bits of its arguments and result count.
  Expr intrinsic_on_bits(std::string_view name, std::vector<LLVMTypeRef> overloads, Exprs arguments,
                         LLVMTypeRef result);

  // Lanes.
  Expr splat(Expr value, int lanes);  // leaves a vector alone
  Expr lane(Expr vector, int index);
  Expr shuffle(Expr a, Expr b, const std::vector<int>& picks);
  Expr all(Expr mask);

  // Memory. Offsets count bytes, and a bool takes one.
  Expr advance(Expr address, Expr offset);
  Expr advance(Expr address, int64_t offset) { return advance(address, int64(offset)); }
  Expr opaque(Expr value);  // the same value, but LLVM's loop optimiser cannot see where it came from
  Expr load(Expr address, DType dtype, int lanes = 1);
  Expr load_where(Expr mask, Expr address, DType dtype);  // zero in the other lanes, whose memory it leaves alone
  Expr load_invariant(Expr address, LLVMTypeRef type);    // of memory that no one changes during the call
  Expr gather(Expr address, Expr offsets, Expr mask, DType dtype);  // zero where `mask` is false
  void store(Expr address, Expr value);
  // Of the elements at 0, 2, 4, ... They touch no memory past the last, and the store none between.
  Expr load_every_other(Expr address, DType dtype, int lanes);
  void store_every_other(Expr address, Expr vector);
  void stream(Expr address, Expr vector);  // a store past the caches, to a multiple of the vector's size
  // These give the old value. A float's extreme is NaN if either is.
  Expr atomic_add(Expr address, Expr value);
  Expr atomic_extreme(Expr address, Expr value, bool is_max);
  void copy_bytes(Expr to, Expr from, Expr count);
  void clear_bytes(Expr address, Expr count);
  void prefetch(Expr address, bool is_needed_soon = false);  // into the first-level cache if so, or else the second
  Expr stack_slot(int bytes);

  // Control flow. A body receives the carried values and returns the next ones.
  using LoopBody = std::function<Exprs(Expr counter, const Exprs& carried)>;
  Exprs loop(Expr begin, Expr end, const Exprs& initial, const LoopBody& body);
  void loop(Expr begin, Expr end, const std::function<void(Expr counter)>& body);
  void loop_at_least_once(Expr begin, Expr end, const std::function<void(Expr counter)>& body);
  // Counts 0, step, ... below `end`, a multiple of `step`. With fewer than two trips it emits no loop.
  Exprs repeat(int64_t end, int64_t step, const Exprs& initial, const LoopBody& body);
  void repeat(int64_t end, int64_t step, const std::function<void(Expr counter)>& body);
  // The same for an int64 `end`, which is positive unless it is a constant.
  Exprs repeat(Expr end, int64_t step, const Exprs& initial, const LoopBody& body);
  void repeat(Expr end, int64_t step, const std::function<void(Expr counter)>& body);
  Exprs branch(Expr condition, const std::function<Exprs()>& if_true, const std::function<Exprs()>& if_false);
  void either(Expr condition, const std::function<void()>& if_true, const std::function<void()>& if_false);
  void when(Expr condition, const std::function<void()>& body);
  // Calls a function of the module that returns nothing. If it is the first call, `body` writes that function.
  void call(const std::string& name, const Exprs& arguments, const std::function<void(const Exprs&)>& body);
  void while_locked(Expr lock, const std::function<void()>& body);  // spins on an int32 that is 0 when free
  // Returns from the function if the external int32 `word` is not zero, which is rare, and then nor is `function()`.
  void return_if_told(const char* word, const char* function);

 private:
  LLVMBuilderRef raw() const { return builder_.get(); }
  Expr wrap(LLVMValueRef value) { return {this, value}; }
  LLVMValueRef pointer_to(LLVMTypeRef type, Expr address);
  LLVMValueRef declare(std::string_view intrinsic, std::vector<LLVMTypeRef>& overloads);
  LLVMBasicBlockRef new_block();
  void enter(LLVMBasicBlockRef block);
  Expr phi(Expr value, LLVMBasicBlockRef from);
  Exprs do_while(Expr begin, Expr end, int64_t step, const Exprs& initial, const LoopBody& body);

  // Builds an instruction that has no effect, unless this block already has the same.
  using Instruction = std::tuple<LLVMOpcode, const void*, const void*>;
  Expr once(const Instruction& instruction, auto build);

  std::map<Instruction, LLVMValueRef> in_this_block_;
  LLVMModuleRef module_;
  LLVMContextRef context_;
  Owned<LLVMBuilderRef, LLVMDisposeBuilder> builder_;
  LLVMValueRef function_ = nullptr;
  int loops_ = 0;  // begun so far
};

// Operators take a plain number on the right. Integers are signed; only != holds for NaN.
template <class T>
concept Operand = std::same_as<T, Expr> || std::is_arithmetic_v<T>;

Expr operator+(Expr a, Operand auto b) { return a.builder->binary(LLVMAdd, LLVMFAdd, a, a.like(b)); }
Expr operator-(Expr a, Operand auto b) { return a.builder->binary(LLVMSub, LLVMFSub, a, a.like(b)); }
Expr operator*(Expr a, Operand auto b) { return a.builder->binary(LLVMMul, LLVMFMul, a, a.like(b)); }
Expr operator/(Expr a, Operand auto b) { return a.builder->binary(LLVMSDiv, LLVMFDiv, a, a.like(b)); }
Expr operator&(Expr a, Operand auto b) { return a.builder->binary(LLVMAnd, a, a.like(b)); }
Expr operator|(Expr a, Operand auto b) { return a.builder->binary(LLVMOr, a, a.like(b)); }
Expr operator^(Expr a, Operand auto b) { return a.builder->binary(LLVMXor, a, a.like(b)); }
Expr operator<<(Expr a, Operand auto b) { return a.builder->binary(LLVMShl, a, a.like(b)); }
Expr operator>>(Expr a, Operand auto b) { return a.builder->binary(LLVMAShr, a, a.like(b)); }
Expr operator<(Expr a, Operand auto b) { return a.builder->compare(LLVMIntSLT, LLVMRealOLT, a, a.like(b)); }
Expr operator<=(Expr a, Operand auto b) { return a.builder->compare(LLVMIntSLE, LLVMRealOLE, a, a.like(b)); }
Expr operator>(Expr a, Operand auto b) { return a.builder->compare(LLVMIntSGT, LLVMRealOGT, a, a.like(b)); }
Expr operator>=(Expr a, Operand auto b) { return a.builder->compare(LLVMIntSGE, LLVMRealOGE, a, a.like(b)); }
Expr equal(Expr a, Operand auto b) { return a.builder->compare(LLVMIntEQ, LLVMRealOEQ, a, a.like(b)); }
Expr unequal(Expr a, Operand auto b) { return a.builder->compare(LLVMIntNE, LLVMRealUNE, a, a.like(b)); }
// 0 <= a < b, for a b that is not negative.
Expr below(Expr a, Operand auto b) { return a.builder->compare(LLVMIntULT, LLVMRealOLT, a, a.like(b)); }
inline Expr operator-(Expr a) { return a.builder->negate(a); }
inline Expr operator~(Expr a) { return a ^ -1; }
inline Expr is_nan(Expr a) { return a.builder->compare(LLVMIntNE, LLVMRealUNO, a, a); }

Expr select(Expr condition, Expr if_true, Operand auto if_false) {
  return condition.builder->select(condition, if_true, if_true.like(if_false));
}

// These give `a` if either is NaN, which is one instruction on x86.
Expr at_least(Expr a, Operand auto b) { return select(a.like(b) > a, a.like(b), a); }
Expr at_most(Expr a, Operand auto b) { return select(a.like(b) < a, a.like(b), a); }

}  // namespace zellige::cpu
