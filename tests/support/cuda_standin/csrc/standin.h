// What the imitations of NCCL and of ATen's kernels need beyond CUDA's own interface.
#pragma once
#include <cuda_runtime_api.h>

#include <functional>

namespace standin {

// The stand-in's form of a kernel. A captured one runs at each replay.
using Task = std::function<void()>;

void enqueue(cudaStream_t stream, Task task);

// Unlike cudaStreamQuery, these two never disturb a capture.
bool is_capturing(cudaStream_t stream);
bool is_idle(cudaStream_t stream);

// A kernel's assertion has failed. No further task runs, and every later call returns the error.
void fail_assertion();
bool has_failed_assertion();

// The calling thread's device, before CUDA_VISIBLE_DEVICES renumbered it.
int physical_device();

}  // namespace standin
