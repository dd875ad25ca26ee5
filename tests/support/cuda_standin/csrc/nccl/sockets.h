// Moving bytes between the ranks of a communicator.
#pragma once
#include "communicator.h"

namespace standin {

struct Flow {
  static Flow to(int peer, Channel channel, const void* data, size_t size) {
    return {peer, channel, true, static_cast<char*>(const_cast<void*>(data)), size};
  }
  static Flow from(int peer, Channel channel, void* data, size_t size) {
    return {peer, channel, false, static_cast<char*>(data), size};
  }

  int peer;
  Channel channel;
  bool sends;
  char* data;
  size_t remaining;
};

// Moves all flows together, and those of one socket and direction in order. False after an abort.
bool transfer(ncclComm_t comm, std::vector<Flow> flows);

// Every rank's value, or nothing after an abort.
template <class T>
std::vector<T> exchange(ncclComm_t comm, Channel channel, const T& own) {
  std::vector<T> all(comm->size, own);
  std::vector<Flow> flows;
  for (int peer = 0; peer < comm->size; ++peer) {
    if (peer == comm->rank) continue;
    flows.push_back(Flow::to(peer, channel, &own, sizeof(T)));
    flows.push_back(Flow::from(peer, channel, &all[peer], sizeof(T)));
  }
  return transfer(comm, flows) ? all : std::vector<T>{};
}

void hang_until_aborted(ncclComm_t comm);
ncclResult_t open_sockets(ncclComm_t comm);
void close_sockets(ncclComm_t comm);

}  // namespace standin
