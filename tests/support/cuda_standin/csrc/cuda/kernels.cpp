// What nvcc's generated code calls. The only compiled kernel that runs is torch.cuda._sleep's:
// operators.cpp keeps ATen from launching any other.
#include <chrono>
#include <cstdio>
#include <cstring>
#include <thread>
#include <unordered_map>

#include "devices.h"
#include "standin.h"

using namespace standin;

namespace {

thread_local cudaStream_t configured_stream;

std::unordered_map<const void*, const char*>& kernel_names() {
  static auto* names = new std::unordered_map<const void*, const char*>;
  return *names;
}

}  // namespace

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t,
                             cudaStream_t stream) {
  RETURN_IF_ERROR(enter_context());
  const auto found = kernel_names().find(kernel);
  const char* name = found == kernel_names().end() ? "of an unknown name" : found->second;
  if (!strstr(name, "spin_kernel")) {
    fprintf(stderr, "The CUDA stand-in cannot run the kernel %.300s\n", name);
    return fail(cudaErrorNotSupported);
  }
  const int64_t cycles = *static_cast<int64_t*>(arguments[0]);
  const std::chrono::duration<double, std::milli> time(double(cycles) / kClockKilohertz);
  enqueue(stream, [time] { std::this_thread::sleep_for(time); });
  return cudaSuccess;
}

extern "C" {

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
char __cudaInitModule(void**) { return 1; }

void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) {
  kernel_names()[kernel] = name;
}

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  configured_stream = stream;
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  *stream = configured_stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared_memory, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_memory, stream);
}

}  // extern "C"
