// Devices, their contexts, and each thread's last error.
#include "devices.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <sstream>
#include <utility>
#include <vector>

#include "standin.h"

namespace standin {
namespace {

std::atomic<bool> contexts[kMaxDevices];
std::atomic<bool> forked;
std::atomic<bool> failed_assertion;
thread_local int current = 0;
thread_local cudaError_t last_error = cudaSuccess;

std::vector<int> read_visible_devices() {
  std::vector<int> devices;
  if (const char* names = getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream list(names);
    for (int device; list >> device && device >= 0 && device < installed_devices(); list.ignore())
      devices.push_back(device);
  } else {
    for (int device = 0; device < installed_devices(); ++device) devices.push_back(device);
  }
  return devices;
}

// As in the driver, the first call fixes the visible devices, and no later fork can use them.
const std::vector<int>& visible_devices() {
  static auto* devices = [] {
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
    return new std::vector<int>(read_visible_devices());
  }();
  return *devices;
}

cudaError_t check_device(int device) {
  if (visible_devices().empty()) return fail(cudaErrorNoDevice);
  if (forked) return fail(cudaErrorInitializationError);
  return size_t(device) < visible_devices().size() ? cudaSuccess : fail(cudaErrorInvalidDevice);
}

int bus_of(int device) { return visible_devices()[device] + 1; }

}  // namespace

cudaError_t fail(cudaError_t error) { return last_error = error; }

int installed_devices() {
  const char* count = getenv("STANDIN_DEVICES");
  return count ? std::min(atoi(count), kMaxDevices) : 4;
}

int current_device() { return current; }
int physical_device() { return visible_devices().at(current); }
bool has_context(int device) { return contexts[device]; }
void fail_assertion() { failed_assertion = true; }
bool has_failed_assertion() { return failed_assertion; }

cudaError_t enter_context() {
  return failed_assertion ? fail(cudaErrorAssert) : cudaSetDevice(current);
}

}  // namespace standin

using namespace standin;

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  RETURN_IF_ERROR(check_device(0));
  *count = visible_devices().size();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  RETURN_IF_ERROR(check_device(current));
  *device = current;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  RETURN_IF_ERROR(check_device(device));
  current = device;
  contexts[device] = true;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) {
  *can_access = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  RETURN_IF_ERROR(check_device(device));
  *value = 0;
  if (attribute == cudaDevAttrComputeCapabilityMajor) *value = 8;
  if (attribute == cudaDevAttrClockRate) *value = kClockKilohertz;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int device) {
  RETURN_IF_ERROR(check_device(device));
  snprintf(id, size, "0000:%02x:00.0", bus_of(device));
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  RETURN_IF_ERROR(check_device(device));
  *properties = {};
  strcpy(properties->name, "Stand-in GPU");
  memset(properties->uuid.bytes, bus_of(device), sizeof properties->uuid.bytes);
  properties->pciBusID = bus_of(device);
  properties->major = 8;
  properties->totalGlobalMem = kDeviceMemory;
  properties->multiProcessorCount = 1;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  return cudaSuccess;
}
