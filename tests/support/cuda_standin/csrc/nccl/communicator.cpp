// Making, questioning and ending communicators.
#include "communicator.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <random>
#include <thread>

#include "sockets.h"

using namespace standin;

namespace {

char last_error[200];

bool is_blocking(const ncclConfig_t* config, bool by_default) {
  return config && config->blocking != NCCL_CONFIG_UNDEF_INT ? config->blocking : by_default;
}

ncclResult_t connect(ncclComm_t comm) {
  return run_on_host(comm, [comm] { return open_sockets(comm); });
}

ncclResult_t release(ncclComm_t comm) {
  while (comm->host_jobs || comm->running.use_count() > 1) usleep(200);
  close_sockets(comm);
  return ncclSuccess;
}

struct SplitChoice {
  int color;
  int key;
  int rank;
  auto operator<=>(const SplitChoice&) const = default;
};

}  // namespace

ncclResult_t standin::run_on_host(ncclComm_t comm, Job job) {
  ++comm->host_jobs;
  auto run = [comm, job] {
    const ncclResult_t result = job();
    if (result) comm->error = result;
    --comm->host_jobs;
    return result;
  };
  if (comm->blocking) return run();
  int device;
  cudaGetDevice(&device);
  std::thread([run, device] {
    cudaSetDevice(device);
    run();
  }).detach();
  return ncclInProgress;
}

void standin::set_last_error(const std::string& message) {
  snprintf(last_error, sizeof last_error, "%s", message.c_str());
}

const char* ncclGetLastError(ncclComm_t) { return last_error; }

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%d-%x%x", getpid(), random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const ncclComm_t comm = *made = new ncclComm(id.internal, rank, size, is_blocking(config, true));
  return at_group_end([comm] { return connect(comm); });
}

ncclResult_t ncclCommInitRank(ncclComm_t* made, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(made, size, id, rank, nullptr);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* made, int size, int rank, int, ncclUniqueId* ids,
                                      ncclConfig_t* config) {
  return ncclCommInitRankConfig(made, size, ids[0], rank, config);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* made,
                           ncclConfig_t* config) {
  *made = nullptr;
  const std::string name =
      parent->id + "/" + std::to_string(parent->split_count++) + "/" + std::to_string(color);
  const bool blocking = is_blocking(config, parent->blocking);
  return run_on_host(parent, [=] {
    const SplitChoice own{color, key, parent->rank};
    std::vector<SplitChoice> members = exchange(parent, kBootstrap, own);
    if (members.empty()) return ncclInternalError;
    if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
    std::erase_if(members, [&](const SplitChoice& other) { return other.color != color; });
    const int rank = std::ranges::count_if(members, [&](auto& other) { return other < own; });
    auto* child = new ncclComm(name, rank, members.size(), blocking);
    const ncclResult_t result = open_sockets(child);
    *made = child;
    return result;
  });
}

ncclResult_t ncclCommShrink(ncclComm_t parent, int* excluded, int count, ncclComm_t* made,
                            ncclConfig_t* config, int flags) {
  if (flags & NCCL_SHRINK_ABORT) parent->aborted = true;
  const int excluded_below =
      std::count_if(excluded, excluded + count, [&](int rank) { return rank < parent->rank; });
  *made = new ncclComm(parent->id + "/shrunk", parent->rank - excluded_below, parent->size - count,
                       is_blocking(config, parent->blocking));
  return connect(*made);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  comm->aborted = true;
  return at_group_end([comm] {
    const ncclResult_t result = release(comm);
    // Real NCCL goes on to free its resources, while the streams already run again.
    if (const char* delay = getenv("STANDIN_ABORT_MS")) usleep(1000 * atoi(delay));
    return result;
  });
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int) { return ncclCommAbort(comm); }

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return run_on_host(comm, [comm] {
    const bool failed = comm->last_launch && cudaEventSynchronize(comm->last_launch);
    return failed ? ncclUnhandledCudaError : ncclSuccess;
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return comm ? release(comm) : ncclSuccess; }

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  if (!comm) return ncclInvalidArgument;
  const bool in_progress = comm->host_jobs && !comm->blocking;  // A job sets its error first.
  *state = comm->error;
  if (*state == ncclSuccess && in_progress) *state = ncclInProgress;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int* count) {
  *count = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommRegister(const ncclComm_t, void* buffer, size_t, void** handle) {
  *handle = buffer;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(const ncclComm_t, void*) { return ncclSuccess; }

ncclResult_t ncclMemAlloc(void** pointer, size_t size) {
  return cudaMalloc(pointer, size) ? ncclUnhandledCudaError : ncclSuccess;
}

ncclResult_t ncclMemFree(void* pointer) {
  return cudaFree(pointer) ? ncclUnhandledCudaError : ncclSuccess;
}
