// A graph is its tasks in the order of their capture, so a replay runs no branches in parallel.
#include "capture.h"

#include <algorithm>
#include <thread>
#include <utility>
#include <vector>

#include "devices.h"
#include "streams.h"

using namespace standin;

struct CUuserObject_st {
  std::shared_ptr<void> object;
};

struct CUgraph_st {
  std::vector<Task> tasks;
  std::vector<std::shared_ptr<void>> user_objects;
};

struct CUgraphExec_st {
  std::shared_ptr<const CUgraph_st> graph;
};

struct standin::Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  // The first is the one that began it.
  std::vector<cudaStream_t> streams;
  cudaGraph_t graph = new CUgraph_st;
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusActive;
};

namespace {

std::mutex capture_mutex;
auto& ongoing = *new std::vector<std::shared_ptr<Capture>>;  // Threads may use it after exit().
unsigned long long last_id = 0;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

bool forbids_unsafe_calls(const Capture& capture) {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return false;
  if (capture.thread == std::this_thread::get_id())
    return capture.mode != cudaStreamCaptureModeRelaxed;
  return thread_mode == cudaStreamCaptureModeGlobal && capture.mode == cudaStreamCaptureModeGlobal;
}

cudaError_t invalidate(Capture& capture, cudaError_t error) {
  if (capture.status) capture.status = cudaStreamCaptureStatusInvalidated;
  return fail(error);
}

}  // namespace

std::shared_ptr<Capture> standin::capture_of(cudaStream_t stream) {
  stream = resolve(stream);
  std::unique_lock lock(capture_mutex);
  return stream->capture;
}

bool standin::is_capturing(cudaStream_t stream) { return capture_of(stream) != nullptr; }

bool standin::add_to_capture(cudaStream_t stream, Task& task) {
  stream = resolve(stream);
  std::unique_lock lock(capture_mutex);
  if (stream->capture) stream->capture->graph->tasks.push_back(std::move(task));
  return stream->capture != nullptr;
}

cudaError_t standin::join_capture(cudaStream_t stream, const std::shared_ptr<Capture>& capture) {
  stream = resolve(stream);
  std::unique_lock lock(capture_mutex);
  if (stream->capture == capture) return cudaSuccess;
  if (stream->capture) return invalidate(*stream->capture, cudaErrorStreamCaptureIsolation);
  if (!capture->status) return fail(cudaErrorInvalidValue);
  capture->streams.push_back(stream);
  stream->capture = capture;
  return cudaSuccess;
}

cudaError_t standin::refuse_if_unsafe() {
  std::unique_lock lock(capture_mutex);
  cudaError_t result = cudaSuccess;
  for (auto& capture : ongoing) {
    if (forbids_unsafe_calls(*capture))
      result = invalidate(*capture, cudaErrorStreamCaptureUnsupported);
  }
  return result;
}

cudaError_t standin::refuse_if_capturing(cudaStream_t stream) {
  if (auto capture = capture_of(stream)) {
    std::unique_lock lock(capture_mutex);
    return invalidate(*capture, cudaErrorStreamCaptureUnsupported);
  }
  return refuse_if_unsafe();
}

cudaError_t standin::refuse_if_captured(const std::shared_ptr<Capture>& capture) {
  if (!capture) return refuse_if_unsafe();
  std::unique_lock lock(capture_mutex);
  return invalidate(*capture, cudaErrorCapturedEvent);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  RETURN_IF_ERROR(enter_context());
  if (resolve(stream) != stream) return fail(cudaErrorStreamCaptureUnsupported);
  std::unique_lock lock(capture_mutex);
  if (stream->capture) return fail(cudaErrorIllegalState);
  stream->capture.reset(new Capture{++last_id, mode, std::this_thread::get_id(), {stream}});
  ongoing.push_back(stream->capture);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = nullptr;
  const auto capture = capture_of(stream);
  if (!capture) return fail(cudaErrorIllegalState);
  std::unique_lock lock(capture_mutex);
  if (capture->streams.front() != stream) return fail(cudaErrorStreamCaptureUnmatched);
  std::erase(ongoing, capture);
  for (cudaStream_t member : capture->streams) member->capture = nullptr;
  const auto status = std::exchange(capture->status, cudaStreamCaptureStatusNone);
  lock.unlock();
  if (status == cudaStreamCaptureStatusInvalidated) {
    delete capture->graph;
    return fail(cudaErrorStreamCaptureInvalidated);
  }
  *graph = capture->graph;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependency_count) {
  if (has_failed_assertion()) return fail(cudaErrorAssert);
  const auto capture = capture_of(stream);
  std::unique_lock lock(capture_mutex);
  *status = capture ? capture->status : cudaStreamCaptureStatusNone;
  if (capture && id) *id = capture->id;
  if (capture && graph) *graph = capture->graph;
  if (dependency_count) *dependency_count = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  if (nodes) return fail(cudaErrorNotSupported);
  *count = graph->tasks.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph)};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  RETURN_IF_ERROR(enter_context());
  enqueue(stream, [graph = executable->graph] {
    for (const Task& task : graph->tasks) task();
  });
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}

// torch makes a user object with one reference, and moves that to a graph. Nothing else is served.
cudaError_t cudaUserObjectCreate(cudaUserObject_t* user_object, void* object, cudaHostFn_t destroy,
                                 unsigned references, unsigned) {
  if (references != 1) return fail(cudaErrorNotSupported);
  *user_object = new CUuserObject_st{{object, destroy}};
  return cudaSuccess;
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t user_object, unsigned) {
  delete user_object;
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t user_object, unsigned,
                                      unsigned flags) {
  if (flags != cudaGraphUserObjectMove) return fail(cudaErrorNotSupported);
  std::unique_lock lock(capture_mutex);
  graph->user_objects.push_back(user_object->object);
  return cudaUserObjectRelease(user_object);
}
