// Each rank sends straight to each rank that needs its data, and sums go in rank order.
#include "operations.h"

#include <algorithm>
#include <cstring>

#include "sockets.h"

namespace standin {
namespace {

using Bytes = std::vector<char>;

// Calls `function` with a value of the type, and one of the type that it is summed in.
template <class Function>
void with_types(ncclDataType_t type, Function function) {
  switch (type) {
    case ncclInt8: return function(int8_t{}, int8_t{});
    case ncclUint8: return function(uint8_t{}, uint8_t{});
    case ncclInt32: return function(int32_t{}, int32_t{});
    case ncclUint32: return function(uint32_t{}, uint32_t{});
    case ncclInt64: return function(int64_t{}, int64_t{});
    case ncclUint64: return function(uint64_t{}, uint64_t{});
    case ncclFloat16: return function(__half{}, float{});
    case ncclBfloat16: return function(__nv_bfloat16{}, float{});
    case ncclFloat32: return function(float{}, float{});
    case ncclFloat64: return function(double{}, double{});
    default: return function(uint8_t{}, uint8_t{});  // The float8 types are only ever moved.
  }
}

template <class T>
T combine(ncclRedOp_t reduction, T left, T right) {
  switch (reduction) {
    case ncclProd: return left * right;
    case ncclMax: return std::max(left, right);
    case ncclMin: return std::min(left, right);
    default: return left + right;
  }
}

void reduce(const Call& call, const Bytes& parts) {
  const size_t count = call.signature.count, ranks = call.comm->size;
  with_types(call.signature.type, [&]<class T, class Sum>(T, Sum) {
    const auto* values = reinterpret_cast<const T*>(parts.data());
    for (size_t i = 0; i < count; ++i) {
      Sum total = Sum(values[i]);
      for (size_t rank = 1; rank < ranks; ++rank)
        total = combine(call.reduction, total, Sum(values[rank * count + i]));
      if (call.reduction == ncclAvg) total /= Sum(ranks);
      static_cast<T*>(call.output)[i] = T(total);
    }
  });
}

Bytes premultiply(const Call& call, size_t size) {
  Bytes scaled(size);
  with_types(call.signature.type, [&]<class T, class Sum>(T, Sum) {
    const auto* values = static_cast<const T*>(call.input);
    const Sum factor = Sum(*static_cast<const T*>(call.factor));
    for (size_t i = 0; i < size / sizeof(T); ++i)
      reinterpret_cast<T*>(scaled.data())[i] = T(Sum(values[i]) * factor);
  });
  return scaled;
}

bool data_goes(const Signature& signature, int from, int to) {
  switch (signature.operation) {
    case Operation::kBroadcast: return from == signature.root;
    case Operation::kReduce:
    case Operation::kGather: return to == signature.root;
    default: return true;
  }
}

void run_collective(const Call& call) {
  const Signature& signature = call.signature;
  const ncclComm_t comm = call.comm;
  const std::vector<Signature> signatures = exchange(comm, kCollectives, signature);
  if (std::ranges::count(signatures, signature) != comm->size) return hang_until_aborted(comm);

  const size_t bytes = signature.bytes();
  const bool has_one_source = signature.operation == Operation::kBroadcast;
  const bool input_is_split = signature.operation == Operation::kReduceScatter ||
                              signature.operation == Operation::kAllToAll;
  Bytes scaled;
  if (call.factor) scaled = premultiply(call, input_is_split ? bytes * comm->size : bytes);
  const char* input = call.factor ? scaled.data() : static_cast<const char*>(call.input);

  Bytes parts(has_one_source ? bytes : bytes * comm->size);
  std::vector<Flow> flows;
  for (int peer = 0; peer < comm->size; ++peer) {
    const char* outgoing = input_is_split ? input + peer * bytes : input;
    char* incoming = has_one_source ? parts.data() : parts.data() + peer * bytes;
    const bool sends = data_goes(signature, comm->rank, peer);
    if (peer == comm->rank) {
      if (sends) memcpy(incoming, outgoing, bytes);
      continue;
    }
    if (sends) flows.push_back(Flow::to(peer, kCollectives, outgoing, bytes));
    if (data_goes(signature, peer, comm->rank))
      flows.push_back(Flow::from(peer, kCollectives, incoming, bytes));
  }
  if (!transfer(comm, flows) || !data_goes(signature, signature.root, comm->rank)) return;
  if (signature.reduces()) return reduce(call, parts);
  memcpy(call.output, parts.data(), parts.size());
}

void run_messages(const std::vector<Call>& calls) {
  const ncclComm_t comm = calls.front().comm;
  std::vector<Flow> flows;
  std::vector<const Call*> own_sends, own_receives;
  for (const Call& call : calls) {
    const Signature& signature = call.signature;
    if (!signature.is_message()) continue;
    const bool sends = signature.operation == Operation::kSend;
    if (signature.root == comm->rank) {
      (sends ? own_sends : own_receives).push_back(&call);
    } else if (sends) {
      flows.push_back(Flow::to(signature.root, kMessages, call.input, signature.bytes()));
    } else {
      flows.push_back(Flow::from(signature.root, kMessages, call.output, signature.bytes()));
    }
  }
  for (size_t i = 0; i < std::min(own_sends.size(), own_receives.size()); ++i)
    memmove(own_receives[i]->output, own_sends[i]->input, own_receives[i]->signature.bytes());
  transfer(comm, flows);
}

}  // namespace

size_t size_of(ncclDataType_t type) {
  size_t size = 0;
  with_types(type, [&](auto value, auto) { size = sizeof value; });
  return size;
}

void run_calls(const std::vector<Call>& calls) {
  for (const Call& call : calls) {
    if (!call.signature.is_message()) run_collective(call);
  }
  run_messages(calls);
}

}  // namespace standin
