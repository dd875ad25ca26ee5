// Device memory is host memory.
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "capture.h"
#include "devices.h"

using namespace standin;

namespace {

constexpr size_t kAlignment = 512;

struct Block {
  size_t size = 0;
  cudaMemoryType type = cudaMemoryTypeUnregistered;
  int device = cudaInvalidDeviceId;
};

std::mutex blocks_mutex;
auto& blocks = *new std::map<const char*, Block>;  // Threads may use it after exit().

cudaError_t allocate(void** pointer, size_t size, cudaMemoryType type) {
  RETURN_IF_ERROR(enter_context());
  RETURN_IF_ERROR(refuse_if_unsafe());
  if (size > kDeviceMemory || posix_memalign(pointer, kAlignment, size))
    return fail(cudaErrorMemoryAllocation);
  std::unique_lock lock(blocks_mutex);
  blocks[static_cast<char*>(*pointer)] = {size, type, current_device()};
  return cudaSuccess;
}

Block block_at(const void* pointer) {
  const auto* address = static_cast<const char*>(pointer);
  std::unique_lock lock(blocks_mutex);
  const auto next = blocks.upper_bound(address);
  if (next == blocks.begin()) return {};
  const auto& [start, block] = *std::prev(next);
  return address < start + block.size ? block : Block{};
}

bool is_pageable(const void* pointer) {
  return block_at(pointer).type == cudaMemoryTypeUnregistered;
}

}  // namespace

cudaError_t cudaMalloc(void** pointer, size_t size) {
  return allocate(pointer, size, cudaMemoryTypeDevice);
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  return allocate(pointer, size, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void* pointer) {
  RETURN_IF_ERROR(cudaDeviceSynchronize());
  std::unique_lock lock(blocks_mutex);
  if (blocks.erase(static_cast<char*>(pointer))) free(pointer);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned) {
  RETURN_IF_ERROR(enter_context());
  std::unique_lock lock(blocks_mutex);
  blocks[static_cast<char*>(pointer)] = {size, cudaMemoryTypeHost, current_device()};
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  std::unique_lock lock(blocks_mutex);
  blocks.erase(static_cast<char*>(pointer));
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  RETURN_IF_ERROR(enter_context());
  *available = *total = kDeviceMemory;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const Block block = block_at(pointer);
  *attributes = {};
  attributes->type = block.type;
  attributes->device = block.device;
  attributes->devicePointer = attributes->hostPointer = const_cast<void*>(pointer);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  RETURN_IF_ERROR(enter_context());
  enqueue(stream, [=] { memmove(to, from, size); });
  const bool blocks_host = (is_pageable(to) || is_pageable(from)) && !is_capturing(stream);
  return blocks_host ? cudaStreamSynchronize(stream) : cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  RETURN_IF_ERROR(cudaMemcpyAsync(to, from, size, kind, nullptr));
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  RETURN_IF_ERROR(enter_context());
  enqueue(stream, [=] { memset(to, value, size); });
  return cudaSuccess;
}

cudaError_t cudaMemset(void* to, int value, size_t size) {
  return cudaMemsetAsync(to, value, size, nullptr);
}
