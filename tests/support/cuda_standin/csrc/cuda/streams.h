// A stream is a queue of tasks that one thread runs in order.
#pragma once
#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>

#include "standin.h"

namespace standin {
struct Capture;
}

struct CUstream_st {
  CUstream_st(int device, int priority) : device(device), priority(priority) {}

  // Returns how many tasks have been queued, this one included.
  uint64_t push(standin::Task task);
  void wait_until_done(uint64_t count);

  const int device;
  const int priority;
  std::atomic<uint64_t> queued{0};
  std::atomic<uint64_t> done{0};
  // Guarded by the lock in capture.cpp.
  std::shared_ptr<standin::Capture> capture;

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<standin::Task> tasks_;
  bool has_thread_ = false;
};

namespace standin {

// A place in a stream's queue.
struct Position {
  cudaStream_t stream = nullptr;
  uint64_t count = 0;

  bool reached() const { return !stream || stream->done >= count; }
  void wait() const {
    if (stream) stream->wait_until_done(count);
  }
};

// The handles 0, 1 and 2 all mean the current device's default stream.
cudaStream_t resolve(cudaStream_t stream);
Position end_of(cudaStream_t stream);

}  // namespace standin
