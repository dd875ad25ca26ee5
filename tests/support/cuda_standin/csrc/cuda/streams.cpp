// None synchronizes with the default stream, since torch makes only non-blocking ones.
#include "streams.h"

#include <pthread.h>
#include <signal.h>

#include <thread>
#include <utility>
#include <vector>

#include "capture.h"
#include "devices.h"

using namespace standin;

namespace {

// An idle stream keeps no thread, which tests would take for a leak.
constexpr std::chrono::milliseconds kIdleLife(20);

struct Streams {
  Streams() {
    for (int device = 0; device < kMaxDevices; ++device) all.push_back(new CUstream_st(device, 0));
  }
  std::mutex mutex;
  // It begins with each device's default stream.
  std::vector<cudaStream_t> all;
};

Streams& streams() {
  static auto* streams = new Streams;  // It is never destroyed, since threads outlive exit().
  return *streams;
}

}  // namespace

uint64_t CUstream_st::push(Task task) {
  std::unique_lock lock(mutex_);
  if (!std::exchange(has_thread_, true)) std::thread([this] { serve(); }).detach();
  tasks_.push_back(std::move(task));
  changed_.notify_all();
  return ++queued;
}

void CUstream_st::wait_until_done(uint64_t count) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return done >= count; });
}

void CUstream_st::serve() {
  sigset_t all_signals;  // A GPU takes no signals.
  sigfillset(&all_signals);
  pthread_sigmask(SIG_BLOCK, &all_signals, nullptr);
  pthread_setname_np(pthread_self(), "standin-stream");
  cudaSetDevice(device);

  std::unique_lock lock(mutex_);
  while (changed_.wait_for(lock, kIdleLife, [&] { return !tasks_.empty(); })) {
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    if (!has_failed_assertion()) task();
    task = nullptr;
    lock.lock();
    ++done;
    changed_.notify_all();
  }
  has_thread_ = false;
}

cudaStream_t standin::resolve(cudaStream_t stream) {
  if (uintptr_t(stream) > uintptr_t(cudaStreamPerThread)) return stream;
  std::unique_lock lock(streams().mutex);
  return streams().all[current_device()];
}

Position standin::end_of(cudaStream_t stream) {
  stream = resolve(stream);
  return {stream, stream->queued};
}

void standin::enqueue(cudaStream_t stream, Task task) {
  if (!add_to_capture(stream, task)) resolve(stream)->push(std::move(task));
}

bool standin::is_idle(cudaStream_t stream) {
  return !is_capturing(stream) && end_of(stream).reached();
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  RETURN_IF_ERROR(enter_context());
  *stream = new CUstream_st(current_device(), priority);
  std::unique_lock lock(streams().mutex);
  streams().all.push_back(*stream);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = resolve(stream)->priority;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  RETURN_IF_ERROR(enter_context());
  RETURN_IF_ERROR(refuse_if_capturing(stream));
  return end_of(stream).reached() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  RETURN_IF_ERROR(enter_context());
  RETURN_IF_ERROR(refuse_if_capturing(stream));
  end_of(stream).wait();
  return enter_context();
}

cudaError_t cudaDeviceSynchronize() {
  RETURN_IF_ERROR(enter_context());
  std::unique_lock lock(streams().mutex);
  const std::vector<cudaStream_t> all = streams().all;
  lock.unlock();

  std::vector<Position> ends;
  for (cudaStream_t stream : all) {
    if (stream->device != current_device()) continue;
    RETURN_IF_ERROR(refuse_if_capturing(stream));
    ends.push_back(end_of(stream));
  }
  for (const Position& end : ends) end.wait();
  return enter_context();
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  RETURN_IF_ERROR(enter_context());
  enqueue(stream, [=] { function(data); });
  return cudaSuccess;
}
