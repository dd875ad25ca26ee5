// Stream capture. The rules are those of cudaThreadExchangeStreamCaptureMode in cuda_runtime_api.h.
#pragma once
#include <memory>

#include "standin.h"

namespace standin {

struct Capture;

// Null if the stream is not capturing.
std::shared_ptr<Capture> capture_of(cudaStream_t stream);

// Takes the task if the stream is capturing.
bool add_to_capture(cudaStream_t stream, Task& task);

// For a wait on an event that was last recorded in `capture`, which may be null.
cudaError_t join_capture(cudaStream_t stream, const std::shared_ptr<Capture>& capture);

// Each of these fails, and spoils the captures at issue, where CUDA forbids a call.
// The first is for calls that are "potentially unsafe", such as cudaMalloc and cudaEventQuery.
cudaError_t refuse_if_unsafe();
// The second is for waiting for a stream, which is unsafe too.
cudaError_t refuse_if_capturing(cudaStream_t stream);
// The third is for waiting for an event that was last recorded in `capture`.
cudaError_t refuse_if_captured(const std::shared_ptr<Capture>& capture);

}  // namespace standin
