#include "acmeccl.h"

#include <c10/util/BFloat16.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstring>
#include <memory>
#include <random>
#include <set>
#include <utility>
#include <vector>

#include "streams.h"

namespace {

struct Transfer {
  char* data;
  size_t left;
  int peer;
  bool sending;
  bool acknowledged = false;
};

// A message goes one way on a pair's first socket, and its receipt comes back on the second.
struct Links {
  int rank, size;
  std::vector<int> data, receipts;
  std::atomic<int> error = 0;
  std::atomic<bool> aborted = false;
  std::atomic<int> running = 0;

  ~Links() {
    for (auto& sockets : {data, receipts})
      for (int socket : sockets) close(socket);
  }

  void run(std::vector<Transfer> transfers) {
    if (running++) error = EBUSY;  // A communicator's kernels must not overlap.
    while (!transfers.empty() && !aborted) {
      std::vector<pollfd> awaited;
      std::set<std::pair<int, bool>> busy;
      for (auto& transfer : transfers) {
        if (!error && busy.insert({transfer.peer, transfer.sending}).second) advance(transfer, awaited);
      }
      if (!std::erase_if(transfers, [](auto& t) { return t.acknowledged; })) poll(awaited.data(), awaited.size(), 20);
    }
    --running;
  }

  void advance(Transfer& t, std::vector<pollfd>& awaited) {
    char receipt = 0;
    bool body = t.left, writing = body == t.sending;
    int socket = (body ? data : receipts)[t.peer], flags = MSG_DONTWAIT | MSG_NOSIGNAL;
    char* at = body ? t.data : &receipt;
    ssize_t moved = writing ? send(socket, at, body ? t.left : 1, flags) : recv(socket, at, body ? t.left : 1, flags);
    if (moved == 0 || (moved < 0 && errno != EAGAIN)) {
      error = ECONNRESET;
    } else if (moved > 0) {
      t.acknowledged = !body;
      if (body) t.data += moved, t.left -= moved;
      if (body && !t.left) return advance(t, awaited);
    }
    awaited.push_back({socket, short(writing ? POLLOUT : POLLIN), 0});
  }

  void all_gather(const void* in, char* out, size_t bytes) {
    std::vector<Transfer> transfers;
    memmove(out + rank * bytes, in, bytes);
    for (int peer = 0; peer < size; ++peer) {
      if (peer == rank) continue;
      transfers.push_back({out + rank * bytes, bytes, peer, true});
      transfers.push_back({out + peer * bytes, bytes, peer, false});
    }
    run(transfers);
  }

  template <class T>
  void all_reduce(const void* in, void* out, size_t count, int op) {
    std::unique_ptr<T[]> all(new T[count * size]);
    all_gather(in, reinterpret_cast<char*>(all.get()), count * sizeof(T));
    for (size_t i = 0; i < count && !aborted; ++i) {
      T total = all[i];
      for (int member = 1; member < size; ++member) {
        T part = all[member * count + i];
        if (op == acmeSum) total += part;
        else if (op == acmeProd) total *= part;
        else if (part != part || (op == acmeMin ? part < total : part > total)) total = part;
      }
      static_cast<T*>(out)[i] = total;
    }
  }
};

thread_local struct {
  int depth = 0;
  std::shared_ptr<Links> links;
  int64_t stream;
  std::vector<Transfer> transfers;
} group;

sockaddr_un address_of(const char* id, int rank) {
  sockaddr_un address{AF_UNIX};  // With a leading zero, it is no file.
  snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s-%d", id, rank);
  return address;
}

}  // namespace

struct AcmeComm {
  std::shared_ptr<Links> links;
};

static int transfer(Transfer transfer, AcmeComm* comm, int64_t stream) {
  if (!comm->links || transfer.peer == comm->links->rank) return EINVAL;
  acmeGroupStart();
  group.links = comm->links, group.stream = stream;
  if (transfer.left) group.transfers.push_back(transfer);
  return acmeGroupEnd();
}

int acmeGetUniqueId(char* id) {
  snprintf(id, 64, "acmeccl-%d-%u", getpid(), std::random_device()());
  return 0;
}

int acmeCommInitRank(AcmeComm** comm, int size, const char* id, int rank) {
  auto links = std::make_shared<Links>(rank, size, std::vector(size, -1), std::vector(size, -1));
  auto own = address_of(id, rank);
  int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (bind(listener, (sockaddr*)&own, sizeof own) || listen(listener, 2 * size)) return errno;
  for (int label = 2 * rank; label < 2 * rank + 2; ++label) {
    for (int peer = 0; peer < rank; ++peer) {
      int link = (label % 2 ? links->receipts : links->data)[peer] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
      for (auto theirs = address_of(id, peer); connect(link, (sockaddr*)&theirs, sizeof theirs);) usleep(1000);
      send(link, &label, sizeof label, MSG_NOSIGNAL);
    }
  }
  for (int left = 2 * (size - rank - 1), label = 0; left; --left) {
    int link = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    if (recv(link, &label, sizeof label, MSG_WAITALL) <= 0) return ECONNRESET;
    (label % 2 ? links->receipts : links->data)[label / 2] = link;
  }
  close(listener);
  *comm = new AcmeComm{links};
  return 0;
}

int acmeCommGetAsyncError(AcmeComm* comm) { return comm->links ? comm->links->error.load() : EINVAL; }

// The handle is left behind, so that a call after the end is an error and not a crash.
int acmeCommDestroy(AcmeComm* comm) { return std::exchange(comm->links, nullptr) ? 0 : EINVAL; }

int acmeCommAbort(AcmeComm* comm) {
  if (comm->links) comm->links->aborted = true;
  return acmeCommDestroy(comm);
}

int acmeGroupStart() { return ++group.depth, 0; }

int acmeGroupEnd() {
  if (!group.depth) return EINVAL;
  if (!--group.depth && group.links) {
    auto run = [links = std::move(group.links), all = std::move(group.transfers)] { links->run(all); };
    acme::queue(group.stream).submit(std::move(run));
  }
  return 0;
}

int acmeSend(const void* data, size_t bytes, int peer, AcmeComm* comm, int64_t stream) {
  return transfer({(char*)data, bytes, peer, true}, comm, stream);
}

int acmeRecv(void* data, size_t bytes, int peer, AcmeComm* comm, int64_t stream) {
  return transfer({(char*)data, bytes, peer, false}, comm, stream);
}

int acmeAllGather(const void* in, void* out, size_t bytes, AcmeComm* comm, int64_t stream) {
  if (!comm->links) return EINVAL;
  if (bytes) acme::queue(stream).submit([=, links = comm->links] { links->all_gather(in, (char*)out, bytes); });
  return 0;
}

int acmeAllReduce(const void* in, void* out, size_t count, int type, int op, AcmeComm* comm, int64_t stream) {
  if (!comm->links || type < 0 || type > acmeFloat32 || op < 0 || op > acmeMax) return EINVAL;
  const auto reduce = std::array{
      &Links::all_reduce<uint8_t>, &Links::all_reduce<int32_t>, &Links::all_reduce<int64_t>,
      &Links::all_reduce<c10::BFloat16>, &Links::all_reduce<float>}[type];
  if (count) acme::queue(stream).submit([=, links = comm->links] { (*links.*reduce)(in, out, count, op); });
  return 0;
}
