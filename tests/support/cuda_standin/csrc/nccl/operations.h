// What NCCL's kernels do, once their stream gets to them.
#pragma once
#include "communicator.h"

namespace standin {

enum class Operation {
  kAllReduce, kReduce, kReduceScatter, kBroadcast, kAllGather, kGather, kAllToAll, kSend, kRecv
};

size_t size_of(ncclDataType_t type);

// What the ranks of a collective must agree on.
struct Signature {
  Operation operation;
  size_t count;
  ncclDataType_t type;
  // For a message, this is the peer.
  int root = 0;

  bool operator==(const Signature&) const = default;
  size_t bytes() const { return count * size_of(type); }
  bool is_message() const { return operation >= Operation::kSend; }
  bool reduces() const { return operation <= Operation::kReduceScatter; }
};

struct Call {
  Signature signature;
  const void* input;
  void* output;
  ncclComm_t comm;
  cudaStream_t stream;
  ncclRedOp_t reduction = ncclSum;
  // That of PREMUL_SUM.
  const void* factor = nullptr;
};

// Runs the calls of one group on one communicator: the collectives in order, then all messages.
void run_calls(const std::vector<Call>& calls);

}  // namespace standin
