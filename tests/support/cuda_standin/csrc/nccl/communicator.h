// NCCL over Unix sockets. A call is queued on its stream, and stays there until its peers make it.
//
// What it assumes of real NCCL was read in the source and the user guide of NCCL 2.30.7, at the
// places given. tests/gpu/test_nccl_assumptions.py has a test for each, under its number.
//
// 1. A call returns once it is queued, and holds its stream until the peers make theirs.
//    usage/streams.rst. A real broadcast's root, or a small send, may finish without them.
// 2. Calls that do not match hang. usage/collectives.rst leaves this undefined, and names a crash
//    and wrong data as the other outcomes. Those are not imitated.
// 3. A dead peer goes unnoticed inside a host, since a kernel that waits for one looks only at its
//    own rank's abort flag: checkAbort in src/device/primitives.h. Across hosts, it is an
//    asynchronous ncclRemoteError: socketProgress in src/misc/socket.cc, and ncclProxyProgress in
//    src/proxy.cc. Ranks whose NCCL_HOSTID differs are on different hosts: getHostHash in
//    src/misc/utils.cc.
// 4. Connecting blocks the host: at init; at the first collective of each algorithm, unless
//    NCCL_RUNTIME_CONNECT=0 (env.rst, and ncclPrepareTasks in src/enqueue.cc); and at the first
//    message to or from each peer (p2pTaskAppend there). Here a small all_reduce takes one
//    algorithm and all else another. Real NCCL chooses among more, by a model of their cost.
// 5. Calls on one communicator run in order, whatever their streams: each waits for the
//    communicator's own stream, in ncclLaunchPrepare in src/enqueue.cc.
// 6. An abort ends the communicator's calls, whose outputs are then undefined, and returns once
//    they have left their streams: ncclCommAbort and commDestroySync in src/init.cc.
// 7. An abort from another thread makes a call that is connecting fail: ncclSocketConnect and
//    ncclSocketAccept in src/misc/socket.cc look at the abort flag. "Fault Tolerance" in
//    usage/communicators.rst calls this safe only on a nonblocking communicator. Real NCCL frees
//    the communicator meanwhile, and here it is never freed, so no crash of that kind can show.
// 8. A nonblocking communicator connects and launches on a thread, and takes no further call until
//    that is done: ncclGroupEndInternal in src/group.cc, and ncclCommEnsureReady in src/init.cc.
// 9. Two ranks of one host on one GPU fail at init: initTransportsRank in src/init.cc.
// 10. Calls can be captured in a CUDA graph: usage/cudagraph.rst. Destroying or aborting the
//    communicator then waits until that graph has been destroyed: commDestroySync in src/init.cc.
#pragma once
#include <nccl.h>

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace standin {

// Each pair of ranks has a socket for each, so that their traffic cannot mix.
enum Channel { kBootstrap, kCollectives, kMessages, kSendSetup, kRecvSetup, kChannelCount };

enum class Algorithm { kTree, kRing };

struct Peer {
  Peer() { sockets.fill(-1); }

  std::array<int, kChannelCount> sockets;
  bool on_this_host = true;
  bool send_connected = false;
  bool recv_connected = false;
};

}  // namespace standin

struct ncclComm {
  ncclComm(const std::string& name, int rank, int size, bool blocking)
      : id(std::to_string(std::hash<std::string>{}(name))),
        rank(rank),
        size(size),
        blocking(blocking),
        peers(size) {}

  const std::string id;
  const int rank;
  const int size;
  const bool blocking;
  std::vector<standin::Peer> peers;
  std::set<standin::Algorithm> connected_algorithms;
  int split_count = 0;
  // Those of PREMUL_SUM. The reduction ncclNumOps + i has the factor at i.
  std::vector<const void*> factors;

  std::atomic<bool> aborted{false};
  std::atomic<ncclResult_t> error{ncclSuccess};
  // Work on the host that is in progress.
  std::atomic<int> host_jobs{0};
  // Each launch holds a copy until it has left its stream, or until its graph is destroyed.
  const std::shared_ptr<std::mutex> running = std::make_shared<std::mutex>();
  cudaEvent_t last_launch = nullptr;
};

namespace standin {

using Job = std::function<ncclResult_t()>;

// Does the job now, or if the communicator is nonblocking, on a thread.
ncclResult_t run_on_host(ncclComm_t comm, Job job);

// Does the job when the outermost ncclGroupEnd is called.
ncclResult_t at_group_end(Job job);

void set_last_error(const std::string& message);

}  // namespace standin
