// The driver and NVML. libcuda.so.1 and libnvidia-ml.so.1 are links to this library.
#include <dlfcn.h>

#include "devices.h"

using namespace standin;

namespace {

constexpr int kSuccess = 0;
constexpr int kNvmlNotSupported = 3;

// The driver's error codes have the same numbers as the runtime's.
int not_supported() { return cudaErrorNotSupported; }

}  // namespace

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(not_supported);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

extern "C" {

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  *active = has_context(device);
  return kSuccess;
}

int cuCtxGetCurrent(void** context) {
  static char handles[kMaxDevices];
  *context = has_context(current_device()) ? &handles[current_device()] : nullptr;
  return kSuccess;
}

int cuDeviceGet(int* device, int index) {
  *device = index;
  return kSuccess;
}

int cuDeviceGetAttribute(int* value, int, int) {
  *value = 0;
  return kSuccess;
}

int cuGetErrorString(int, const char** text) {
  *text = "not supported by the CUDA stand-in";
  return kSuccess;
}

int cuThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return cudaThreadExchangeStreamCaptureMode(mode);
}

// With NVML, torch.cuda.device_count() leaves fork() usable.
int nvmlInit() { return kSuccess; }
int nvmlInit_v2() { return kSuccess; }

int nvmlDeviceGetCount_v2(int* count) {
  *count = installed_devices();
  return kSuccess;
}

int nvmlDeviceGetComputeRunningProcesses() { return kNvmlNotSupported; }
int nvmlDeviceGetHandleByPciBusId_v2() { return kNvmlNotSupported; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNvmlNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNvmlNotSupported; }
int nvmlSystemGetCudaDriverVersion_v2() { return kNvmlNotSupported; }

}  // extern "C"
