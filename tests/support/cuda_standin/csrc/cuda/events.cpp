// An event is a place in a stream's queue, or in a capture.
#include <chrono>

#include "capture.h"
#include "devices.h"
#include "streams.h"

using namespace standin;
using Clock = std::chrono::steady_clock;

namespace {

struct Record {
  Position position;
  std::shared_ptr<Capture> capture;
  // If the event is timed, the stream writes this as it gets there.
  std::shared_ptr<Clock::time_point> time;
};

}  // namespace

struct CUevent_st {
  explicit CUevent_st(bool timed) : timed(timed) {}

  Record last_record() {
    std::unique_lock lock(mutex_);
    return record_;
  }

  void set_record(const Record& record) {
    std::unique_lock lock(mutex_);
    record_ = record;
  }

  const bool timed;

 private:
  std::mutex mutex_;
  Record record_;
};

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  RETURN_IF_ERROR(enter_context());
  *event = new CUevent_st(!(flags & cudaEventDisableTiming));
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  RETURN_IF_ERROR(enter_context());
  Record record{end_of(stream), capture_of(stream), nullptr};
  if (event->timed && !record.capture) {
    record.time = std::make_shared<Clock::time_point>();
    record.position.count = resolve(stream)->push([time = record.time] { *time = Clock::now(); });
  }
  event->set_record(record);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  if (!(flags & cudaEventRecordExternal)) return cudaEventRecord(event, stream);
  return fail(cudaErrorNotSupported);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  RETURN_IF_ERROR(enter_context());
  const Record record = event->last_record();
  if (!record.position.stream) return cudaSuccess;
  // A replay keeps the order of the capture, so a wait inside one needs no task.
  if (record.capture || is_capturing(stream)) return join_capture(stream, record.capture);
  if (!record.position.reached()) enqueue(stream, [record] { record.position.wait(); });
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  RETURN_IF_ERROR(enter_context());
  const Record record = event->last_record();
  RETURN_IF_ERROR(refuse_if_captured(record.capture));
  return record.position.reached() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  RETURN_IF_ERROR(enter_context());
  const Record record = event->last_record();
  RETURN_IF_ERROR(refuse_if_captured(record.capture));
  record.position.wait();
  return enter_context();
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t first, cudaEvent_t second) {
  const Record start = first->last_record(), end = second->last_record();
  if (!start.time || !end.time) return fail(cudaErrorInvalidResourceHandle);
  if (!start.position.reached() || !end.position.reached()) return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(*end.time - *start.time).count();
  return cudaSuccess;
}
