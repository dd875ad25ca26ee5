// The CUDA runtime, as far as torch needs it. Whatever is not defined in this folder falls through
// to the real libcudart, which finds no driver and fails.
#pragma once
#include <cuda_runtime_api.h>

#include <cstddef>

#define RETURN_IF_ERROR(call) \
  if (cudaError_t error_ = (call)) return error_

namespace standin {

constexpr int kMaxDevices = 16;
constexpr size_t kDeviceMemory = size_t{16} << 30;
constexpr int kClockKilohertz = 2'000'000;

// Returns the error, and keeps it for cudaGetLastError.
cudaError_t fail(cudaError_t error);

int installed_devices();
int current_device();
bool has_context(int device);

// Most calls begin with this, which makes a context on the thread's device.
cudaError_t enter_context();

}  // namespace standin
