// The test device's streams: each is a thread that runs its kernels in order, and late.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>

namespace acme {

constexpr int kStreamsPerDevice = 32;

class Queue {
 public:
  void submit(std::function<void()> kernel);
  // How many kernels have been submitted. That number is an event.
  uint64_t position();
  bool reached(uint64_t position);
  void await(uint64_t position);

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> kernels_;
  uint64_t submitted_ = 0, finished_ = 0;
  bool served_ = false;
};

// A stream's id is unique across devices.
Queue& queue(int64_t stream);
Queue& current_queue(int device);

}  // namespace acme
