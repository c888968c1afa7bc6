// Streams at their least forgiving. Work waits until the host synchronises with it, or with work that awaits it, so a
// missing event shows. Memory is freed as soon as a stream's order allows, so a free that comes too early shows too.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace emulator {

class Stream;

// A point in a stream: it has happened once that many of the stream's tasks have.
struct Event {
  Stream* stream = nullptr;
  uint64_t position = 0;
  uint64_t capture = 0;  // that it was recorded in, if any

  bool has_happened() const;
};

// Returns its fault, or nothing.
using Task = std::function<std::string()>;

// A chain of tasks, and the objects that last as long as it or one of its replays does.
struct Graph {
  uint64_t id = 0;
  bool spoilt = false;
  std::vector<Task> tasks;
  std::vector<std::shared_ptr<void>> objects;
  std::vector<void*> allocations;  // made and not yet freed by its own nodes
};

class Streams;

class Stream {
 public:
  explicit Stream(int device) : device(device) {}

  Event end() { return {this, done_ + steps_.size()}; }

  const int device;
  std::shared_ptr<Graph> capture;  // takes the stream's work in its place

 private:
  friend Event;
  friend Streams;

  struct Step {
    Task task;
    bool eager = false;
    Event after;
  };

  std::deque<Step> steps_;
  uint64_t done_ = 0;
};

class Streams {
 public:
  Stream& create(int device) { return streams_.emplace_back(device); }

  void enqueue(Stream& stream, Task task) { add(stream, {std::move(task)}); }
  void enqueue_eagerly(Stream& stream, Task task) { add(stream, {std::move(task), true}); }
  void wait(Stream& stream, Event event) { add(stream, {nullptr, true, event}); }

  // Returns the first fault since the last call, or nothing.
  std::string synchronize(Stream& stream);
  void run_until(Event event);
  void drain();

 private:
  void add(Stream& stream, Stream::Step step);
  void run_step(Stream& stream);
  void run_eager_steps();

  std::deque<Stream> streams_;
  std::string fault_;
};

}  // namespace emulator
