#include "sockets.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstdio>
#include <utility>

#include "standin.h"

namespace standin {
namespace {

// How often a wait looks at the abort flag.
constexpr int kPollMilliseconds = 20;

struct Greeting {
  int rank;
  int channel;
};

struct Location {
  size_t host;
  size_t device;
  bool operator==(const Location&) const = default;
};

Location own_location() {
  const char* host = getenv("NCCL_HOSTID");
  return {std::hash<std::string>{}(host ? host : ""), size_t(physical_device())};
}

// The name is abstract, so it leaves no file.
sockaddr_un address_of(ncclComm_t comm, int rank) {
  sockaddr_un address{AF_UNIX, {}};
  snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "standin-nccl-%s-%d",
           comm->id.c_str(), rank);
  return address;
}

int new_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

void connect_to_lower_ranks(ncclComm_t comm) {
  for (int peer = 0; peer < comm->rank; ++peer) {
    const sockaddr_un address = address_of(comm, peer);
    for (int channel = 0; channel < kChannelCount; ++channel) {
      const int fd = comm->peers[peer].sockets[channel] = new_socket();
      while (!comm->aborted && connect(fd, (const sockaddr*)&address, sizeof address)) usleep(2000);
      const Greeting greeting{comm->rank, channel};
      send(fd, &greeting, sizeof greeting, MSG_NOSIGNAL);
    }
  }
}

void accept_higher_ranks(ncclComm_t comm, int listener) {
  int missing = (comm->size - 1 - comm->rank) * kChannelCount;
  while (missing && !comm->aborted) {
    pollfd ready{listener, POLLIN, 0};
    if (poll(&ready, 1, kPollMilliseconds) <= 0) continue;
    const int fd = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    Greeting greeting;
    if (recv(fd, &greeting, sizeof greeting, MSG_WAITALL) == sizeof greeting) {
      comm->peers.at(greeting.rank).sockets.at(greeting.channel) = fd;
      --missing;
    } else {
      close(fd);
    }
  }
}

ncclResult_t compare_locations(ncclComm_t comm) {
  const std::vector<Location> all = exchange(comm, kBootstrap, own_location());
  if (all.empty()) return ncclInternalError;
  for (int peer = 0; peer < comm->size; ++peer) {
    comm->peers[peer].on_this_host = all[peer].host == all[comm->rank].host;
    for (int other = 0; other < peer; ++other) {
      if (all[peer] != all[other]) continue;
      set_last_error("Multiple Ranks are using the same GPU/Partition.");
      return ncclInvalidUsage;
    }
  }
  return ncclSuccess;
}

void lose_peer(ncclComm_t comm, int peer) {
  if (!comm->peers[peer].on_this_host) {
    set_last_error("Connection closed by remote peer " + std::to_string(peer));
    comm->error = ncclRemoteError;
  }
  hang_until_aborted(comm);
}

// Moves what can be moved without waiting. False if the peer has gone.
bool advance(Flow& flow, int fd) {
  const ssize_t moved = flow.sends
                            ? send(fd, flow.data, flow.remaining, MSG_DONTWAIT | MSG_NOSIGNAL)
                            : recv(fd, flow.data, flow.remaining, MSG_DONTWAIT);
  if (moved < 0) return errno == EAGAIN || errno == EINTR;
  flow.data += moved;
  flow.remaining -= moved;
  return moved > 0;
}

}  // namespace

bool transfer(ncclComm_t comm, std::vector<Flow> flows) {
  while (!comm->aborted) {
    std::vector<pollfd> waiting;
    std::set<std::pair<int, bool>> busy;
    for (Flow& flow : flows) {
      const int fd = comm->peers[flow.peer].sockets[flow.channel];
      if (!flow.remaining || busy.contains({fd, flow.sends})) continue;
      if (!advance(flow, fd)) {
        lose_peer(comm, flow.peer);
        return false;
      }
      if (flow.remaining) {
        busy.insert({fd, flow.sends});
        waiting.push_back({fd, short(flow.sends ? POLLOUT : POLLIN), 0});
      }
    }
    if (waiting.empty()) return true;
    poll(waiting.data(), waiting.size(), kPollMilliseconds);
  }
  return false;
}

void hang_until_aborted(ncclComm_t comm) {
  while (!comm->aborted) usleep(1000 * kPollMilliseconds);
}

ncclResult_t open_sockets(ncclComm_t comm) {
  const int listener = new_socket();
  const sockaddr_un address = address_of(comm, comm->rank);
  const bool listening =
      !bind(listener, (const sockaddr*)&address, sizeof address) && !listen(listener, SOMAXCONN);
  if (listening) {
    connect_to_lower_ranks(comm);
    accept_higher_ranks(comm, listener);
  }
  close(listener);
  return listening ? compare_locations(comm) : ncclSystemError;
}

void close_sockets(ncclComm_t comm) {
  for (Peer& peer : comm->peers) {
    for (int& fd : peer.sockets) {
      if (fd >= 0) close(std::exchange(fd, -1));
    }
  }
}

}  // namespace standin
