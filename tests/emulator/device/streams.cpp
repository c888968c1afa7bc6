#include "streams.h"

#include <utility>

namespace emulator {

bool Event::has_happened() const { return !stream || stream->done_ >= position; }

void Streams::add(Stream& stream, Stream::Step step) {
  stream.steps_.push_back(std::move(step));
  run_eager_steps();
}

void Streams::run_step(Stream& stream) {
  const Task task = std::move(stream.steps_.front().task);
  stream.steps_.pop_front();
  ++stream.done_;
  std::string fault = task ? task() : "";
  if (fault_.empty()) fault_ = std::move(fault);
}

void Streams::run_eager_steps() {
  for (bool progress = true; std::exchange(progress, false);) {
    for (Stream& stream : streams_) {
      while (!stream.steps_.empty() && stream.steps_.front().eager && stream.steps_.front().after.has_happened()) {
        run_step(stream);
        progress = true;
      }
    }
  }
}

void Streams::run_until(Event event) {
  while (!event.has_happened()) {
    const Event awaited = event.stream->steps_.front().after;
    if (awaited.has_happened()) {
      run_step(*event.stream);
      run_eager_steps();
    } else {
      run_until(awaited);
    }
  }
}

std::string Streams::synchronize(Stream& stream) {
  run_until(stream.end());
  return std::exchange(fault_, "");
}

void Streams::drain() {
  for (Stream& stream : streams_) synchronize(stream);
}

}  // namespace emulator
