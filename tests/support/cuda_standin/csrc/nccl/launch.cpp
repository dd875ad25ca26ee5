// The host's part of a call: grouping, connecting, and queueing on the stream.
#include <cstring>
#include <map>
#include <utility>

#include "operations.h"
#include "sockets.h"
#include "standin.h"

using namespace standin;

namespace {

constexpr size_t kLargestTreeBytes = 4096;

thread_local int group_depth = 0;
thread_local std::vector<Call> grouped_calls;
thread_local std::vector<Job> grouped_jobs;

Algorithm algorithm_for(const Signature& signature) {
  const bool is_small = signature.bytes() <= kLargestTreeBytes;
  return is_small && signature.operation == Operation::kAllReduce ? Algorithm::kTree
                                                                   : Algorithm::kRing;
}

bool connects_at_runtime() {
  const char* setting = getenv("NCCL_RUNTIME_CONNECT");
  return !setting || strcmp(setting, "0");
}

// A byte each way with each peer that the calls are the first to use. False after an abort.
bool connect_for(const std::vector<Call>& calls) {
  const ncclComm_t comm = calls.front().comm;
  char token = 0;
  std::vector<Flow> flows;
  auto shake_hands = [&](int peer, Channel out, Channel in) {
    if (peer == comm->rank) return;
    flows.push_back(Flow::to(peer, out, &token, 1));
    flows.push_back(Flow::from(peer, in, &token, 1));
  };
  for (const Call& call : calls) {
    const Signature& signature = call.signature;
    Peer& peer = comm->peers[signature.root];
    if (signature.operation == Operation::kSend) {
      if (!std::exchange(peer.send_connected, true))
        shake_hands(signature.root, kSendSetup, kRecvSetup);
    } else if (signature.operation == Operation::kRecv) {
      if (!std::exchange(peer.recv_connected, true))
        shake_hands(signature.root, kRecvSetup, kSendSetup);
    } else if (comm->connected_algorithms.insert(algorithm_for(signature)).second &&
               connects_at_runtime()) {
      for (int rank = 0; rank < comm->size; ++rank) shake_hands(rank, kBootstrap, kBootstrap);
    }
  }
  return transfer(comm, flows);
}

ncclResult_t launch(const std::vector<Call>& calls) {
  if (!connect_for(calls)) return ncclInternalError;
  const ncclComm_t comm = calls.front().comm;
  const cudaStream_t stream = calls.front().stream;
  // A capture cannot wait for work outside it, so replays only take turns, by the lock.
  const bool keeps_order = !is_capturing(stream);
  if (!comm->last_launch) cudaEventCreateWithFlags(&comm->last_launch, cudaEventDisableTiming);
  if (keeps_order) cudaStreamWaitEvent(stream, comm->last_launch);
  enqueue(stream, [calls, running = comm->running] {
    std::unique_lock lock(*running);
    run_calls(calls);
  });
  if (keeps_order) cudaEventRecord(comm->last_launch, stream);
  return ncclSuccess;
}

ncclResult_t submit(Call call) {
  const Signature& signature = call.signature;
  const ncclComm_t comm = call.comm;
  if (!comm || signature.root < 0 || signature.root >= comm->size) return ncclInvalidArgument;
  // NCCL reduces float8 only on GPUs newer than the one imitated.
  if (signature.reduces() && signature.type >= ncclFloat8e4m3) return ncclInvalidArgument;
  if (comm->aborted) return ncclInvalidUsage;
  if (comm->error) return comm->error;
  if (!comm->blocking && comm->host_jobs) {
    set_last_error("Attempt to use communicator before the previous operation returned");
    return ncclInvalidArgument;
  }
  if (call.reduction >= ncclNumOps) call.factor = comm->factors.at(call.reduction - ncclNumOps);
  ncclGroupStart();
  if (signature.count) grouped_calls.push_back(call);
  return ncclGroupEnd();
}

}  // namespace

ncclResult_t standin::at_group_end(Job job) {
  ncclGroupStart();
  grouped_jobs.push_back(std::move(job));
  return ncclGroupEnd();
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (!group_depth) return ncclInvalidUsage;
  if (--group_depth) return ncclSuccess;
  ncclResult_t result = ncclSuccess;
  for (const Job& job : std::exchange(grouped_jobs, {})) {
    if (const ncclResult_t status = job()) result = status;
  }
  std::map<std::string, std::vector<Call>> by_communicator;  // All ranks take them in one order.
  for (const Call& call : std::exchange(grouped_calls, {}))
    by_communicator[call.comm->id].push_back(call);
  for (const auto& entry : by_communicator) {
    const std::vector<Call>& calls = entry.second;
    const ncclResult_t status = run_on_host(calls.front().comm, [calls] { return launch(calls); });
    if (status) result = status;
  }
  return result;
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  return submit({{Operation::kAllReduce, count, type}, input, output, comm, stream, reduction});
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                        ncclRedOp_t reduction, int root, ncclComm_t comm, cudaStream_t stream) {
  return submit({{Operation::kReduce, count, type, root}, input, output, comm, stream, reduction});
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  return submit({{Operation::kReduceScatter, count, type}, input, output, comm, stream, reduction});
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return submit({{Operation::kBroadcast, count, type, root}, input, output, comm, stream});
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return submit({{Operation::kAllGather, count, type}, input, output, comm, stream});
}

ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return submit({{Operation::kGather, count, type, root}, input, output, comm, stream});
}

ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return submit({{Operation::kAllToAll, count, type}, input, output, comm, stream});
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return submit({{Operation::kSend, count, type, peer}, input, nullptr, comm, stream});
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit({{Operation::kRecv, count, type, peer}, nullptr, output, comm, stream});
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* reduction, void* factor, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  *reduction = ncclRedOp_t(ncclNumOps + comm->factors.size());
  // A queued call may outlive ncclRedOpDestroy, so the copy is never freed.
  if (residence != ncclScalarDevice) factor = memcpy(new double, factor, size_of(type));
  comm->factors.push_back(factor);
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) { return ncclSuccess; }
