#include "block.h"

#include <algorithm>
#include <bit>
#include <cstdarg>
#include <cstdio>
#include <numeric>

namespace emulator {
namespace {

constexpr int kRegistersPerMultiprocessor = 65536;

void run_thread() {
  block().launch.entry->call(block().launch.arguments);
  const Thread& thread = self();
  if (thread.store_agent >= 0 && int(thread.clock.now(thread.store_agent).time) < thread.last_store_group) {
    fault("it exits while a TMA store may still read shared memory");
  }
  if (!block().warp().accumulators.empty()) fault("it exits with a wgmma in flight");
  if (!thread.copies.empty()) fault("it exits with a cp.async in flight");
  self().finished = true;
  block().suspend("nothing");
}

}  // namespace

Block::Block(const Launch& launch, unsigned index, uint64_t seed)
    : launch(launch),
      index(index),
      random(seed),
      shared(launch.shared_bytes),
      engine{int(launch.threads), Clock(launch.threads)},
      warps(launch.threads / kLanes + 1),
      reshuffle_period_(uint64_t{1} << (3 + random() % 10)) {
  const int most_registers = kRegistersPerMultiprocessor / (launch.entry->max_threads * launch.entry->min_blocks);
  for (Warp& warp : warps) {
    warp.priority = random();
    warp.registers = std::min(most_registers / 8 * 8, 256);
  }
  for (int i = 0; i < launch.threads; ++i) {
    Thread& thread = threads.emplace_back(Thread{add_agent("thread", i), Clock(launch.threads)});
    thread.tick();
    thread.context.start(i, run_thread);
    wake(thread);
  }
  engine.context.start(launch.threads, run_copy_engine);
}

int Block::add_agent(const char* name, int number) {
  if (agent_names_.size() == launch.threads + Clock::kOtherAgents) fault("too many barriers for the emulator");
  agent_names_.push_back(std::string(name).append(" ").append(std::to_string(number)));
  return int(agent_names_.size()) - 1;
}

void Block::wake(Thread& thread) { warps[thread.index / kLanes].runnable |= 1u << thread.index % kLanes; }

void Block::wake_all(std::vector<Thread*>& waiters) {
  for (Thread* thread : waiters) wake(*thread);
  waiters.clear();
}

void Block::suspend(const char* waiting_for) {
  current->waiting_for = waiting_for;
  current->context.switch_to(scheduler_);
}

void Block::yield() {
  wake(*current);
  suspend("its turn");
}

void Block::stop(const char* message) {
  fault_ = (current == &engine ? "a TMA transfer" : "thread " + std::to_string(current->index)) +
           ", in or after line " + std::to_string(current->line) + ": " + message;
  suspend("nothing");
  __builtin_unreachable();
}

Thread* Block::choose_next() {
  Warp* best = nullptr;
  for (Warp& warp : warps) {
    if (warp.runnable && (!best || warp.priority > best->priority)) best = &warp;
  }
  if (!best) return nullptr;
  const uint64_t draw = random();
  if ((draw >> 8 & (reshuffle_period_ - 1)) == 0) warps[random() % warps.size()].priority = random();
  const int first = int(draw % kLanes);
  const int lane = (first + std::countr_zero(std::rotr(best->runnable, first))) % kLanes;
  best->runnable &= ~(1u << lane);
  return best == &warps.back() ? &engine : &threads[(best - warps.data()) * kLanes + lane];
}

std::string Block::run() {
  running_block = this;
  while (fault_.empty() && (current = choose_next())) scheduler_.switch_to(current->context);
  running_block = nullptr;
  return fault_.empty() ? check_end() : fault_;
}

std::string Block::check_end() const {
  std::string stuck;
  const Thread* previous = nullptr;
  for (const Thread& thread : threads) {
    if (thread.finished) continue;
    if (previous && previous->line == thread.line && previous->waiting_for == thread.waiting_for) continue;
    stuck += "\n  from thread " + std::to_string(thread.index) + ": waiting for " + thread.waiting_for +
             " in or after line " + std::to_string(thread.line);
    previous = &thread;
  }
  if (!stuck.empty()) return "deadlock" + stuck;
  for (size_t i = 0; i + 1 < warps.size(); ++i) {
    if (warps[i].history != warps[i / 4 * 4].history)
      return "the warps of a warpgroup differ in their wgmmas or setmaxnregs";
  }
  for (const auto& [address, barrier] : mbarriers) {
    const Stamp load = barrier.last_load;
    if (std::ranges::none_of(threads, [&](const Thread& thread) { return thread.clock.has_seen(load); })) {
      return std::string("the block exits without waiting for ") + agent_name(barrier.agent);
    }
  }
  return "";
}

std::string run(const Launch& launch) {
  std::mt19937_64 random(launch.seed);
  std::vector<unsigned> order(launch.blocks);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  for (const unsigned index : order) {
    const std::string fault = Block(launch, index, random()).run();
    if (!fault.empty()) return "block " + std::to_string(index) + ": " + fault;
  }
  return "";
}

void fault(const char* format, ...) {
  char message[512];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  block().stop(message);
}

unsigned thread_index() { return self().index; }
unsigned block_index() { return block().index; }
unsigned block_count() { return block().launch.blocks; }

}  // namespace emulator
