// A c10d backend over acmeccl, which stands in for ProcessGroupNCCL. Like XCCL, it has no watchdog.
#include <ATen/ops/zeros.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "acmeccl.h"

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

namespace {

using namespace c10d;
using at::Tensor;
using Tensors = std::vector<Tensor>;
using Lists = std::vector<Tensors>;
using Handle = c10::intrusive_ptr<Work>;

constexpr auto kType = c10::DeviceType::PrivateUse1;

const auto* runtime() { return c10::impl::getDeviceGuardImpl(kType); }

void check(int error) { TORCH_CHECK(!error, "acmeccl: ", strerror(error)); }

// It is made on the stream that the operation is on.
struct StreamWork final : Work {
  StreamWork(c10::Stream stream, Tensors outputs) : device(stream.device()), outputs(outputs) {
    done.record(stream);
    future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{device});
    future->markCompleted(outputs);
  }
  bool wait(std::chrono::milliseconds) override { return done.block(runtime()->getStream(device)), true; }
  bool isCompleted() override { return done.query(); }
  Tensors result() override { return outputs; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future; }

  c10::Device device;
  Tensors outputs;
  c10::Event done{kType};
  c10::intrusive_ptr<c10::ivalue::Future> future;
};

struct ProcessGroupAcme final : Backend {
  ProcessGroupAcme(const std::string& id, int rank, int size) : Backend(rank, size) {
    check(acmeCommInitRank(&comm, size, id.c_str(), rank));
  }

  const std::string getBackendName() const override { return "acmec10d"; }
  bool supportsSplitting() const override { return true; }
  bool supportsCoalescing() const override { return true; }
  void setTimeout(std::chrono::milliseconds) override {}
  void abort() override { acmeCommAbort(comm); }
  void shutdown() override { stream.synchronize(), acmeCommDestroy(comm); }

  void startCoalescing() override { check(acmeGroupStart()); }
  Handle endCoalescing() override {
    return run({}, {}, [&] { check(acmeGroupEnd()); });
  }

  Handle send(Tensors& t, int dst, int) override {
    return run({}, t, [&] { post(t[0], dst); });
  }
  Handle recv(Tensors& t, int src, int) override {
    return run(t, {}, [&] { fetch(t[0], src); });
  }
  Handle broadcast(Tensors& t, const BroadcastOptions& how) override {
    bool root = rank_ == how.rootRank;
    return exchange(root ? Tensors() : only(t[0], how.rootRank), root ? Tensors(size_, t[0]) : Tensors(), t);
  }
  Handle allgather(Lists& out, Tensors& t, const AllgatherOptions&) override {
    return exchange(out[0], Tensors(size_, t[0]), out[0]);
  }
  Handle gather(Lists& out, Tensors& t, const GatherOptions& how) override {
    return exchange(out.empty() ? Tensors() : out[0], only(t[0], how.rootRank), {});
  }
  Handle scatter(Tensors& out, Lists& t, const ScatterOptions& how) override {
    return exchange(only(out[0], how.rootRank), t.empty() ? Tensors() : t[0], out);
  }
  Handle alltoall_base(Tensor& out, Tensor& t, std::vector<int64_t>& out_rows, std::vector<int64_t>& rows,
                       const AllToAllOptions&) override {
    auto parts = [&](Tensor& whole, auto& n) { return n.empty() ? whole.chunk(size_) : whole.split(n); };
    return exchange(parts(out, out_rows), parts(t, rows), {out});
  }
  Handle _allgather_base(Tensor& out, Tensor& t, const AllgatherOptions& how) override {
    Tensors outs{out}, tensors{t};
    return allgather_into_tensor_coalesced(outs, tensors, how);
  }
  Handle allgather_into_tensor_coalesced(Tensors& out, Tensors& t, const AllgatherOptions&) override {
    return run(out, t, [&] {
      for (size_t i = 0; i < t.size(); ++i)
        check(acmeAllGather(t[i].data_ptr(), out[i].data_ptr(), t[i].nbytes(), comm, stream.id()));
    });
  }
  Handle allreduce(Tensors& t, const AllreduceOptions& how) override {
    return run(t, {}, [&] {
      for (auto& one : t) reduce_in_place(one, how.reduceOp);
    });
  }
  Handle allreduce_coalesced(Tensors& t, const AllreduceCoalescedOptions& how) override { return allreduce(t, how); }
  Handle _reduce_scatter_base(Tensor& out, Tensor& t, const ReduceScatterOptions& how) override {
    Tensors outs{out}, tensors{t};
    return reduce_scatter_tensor_coalesced(outs, tensors, how);
  }
  Handle reduce_scatter_tensor_coalesced(Tensors& out, Tensors& t, const ReduceScatterOptions& how) override {
    return run(out, t, [&] {
      for (size_t i = 0; i < t.size(); ++i)
        out[i].view(-1).copy_(reduce_in_place(t[i].clone(), how.reduceOp).view({size_, -1})[rank_]);
    });
  }
  Handle barrier(const BarrierOptions&) override {
    Tensors token{at::zeros({1}, stream.device())};
    Handle work = allreduce(token, {});
    return stream.synchronize(), work;
  }

  template <class Body>
  Handle run(const Tensors& outputs, const Tensors& inputs, Body body) {
    c10::Event ready(kType);
    ready.record(runtime()->getStream(stream.device()));
    ready.block(stream);
    c10::StreamGuard guard(stream);
    for (auto& tensors : {outputs, inputs})
      for (auto& t : tensors)
        if (t.defined()) runtime()->recordDataPtrOnStream(t.storage().data_ptr(), stream);
    body();
    return c10::make_intrusive<StreamWork>(stream, outputs);
  }

  // Both are by peer, and may be short or have gaps.
  Handle exchange(Tensors incoming, Tensors outgoing, const Tensors& outputs) {
    incoming.resize(size_), outgoing.resize(size_);
    Tensors all = incoming;
    all.insert(all.end(), outgoing.begin(), outgoing.end());
    return run(outputs, all, [&] {
      if (incoming[rank_].defined() && outgoing[rank_].defined()) incoming[rank_].copy_(outgoing[rank_]);
      acmeGroupStart();
      for (int peer = 0; peer < size_; ++peer) {
        if (peer != rank_ && outgoing[peer].defined()) post(outgoing[peer], peer);
        if (peer != rank_ && incoming[peer].defined()) fetch(incoming[peer], peer);
      }
      check(acmeGroupEnd());
    });
  }

  Tensors only(const Tensor& t, int peer) {
    Tensors tensors(size_);
    return tensors[peer] = t, tensors;
  }
  void post(const Tensor& t, int dst) { check(acmeSend(t.data_ptr(), t.nbytes(), dst, comm, stream.id())); }
  void fetch(const Tensor& t, int src) { check(acmeRecv(t.data_ptr(), t.nbytes(), src, comm, stream.id())); }

  Tensor reduce_in_place(Tensor t, ReduceOp::RedOpType op) {
    auto index = [](auto all, auto one) { return int(std::find(all.begin(), all.end(), one) - all.begin()); };
    int type = index(std::array{at::kByte, at::kInt, at::kLong, at::kBFloat16, at::kFloat}, t.scalar_type());
    int code = index(std::array{ReduceOp::SUM, ReduceOp::PRODUCT, ReduceOp::MIN, ReduceOp::MAX}, op);
    bool mean = op == ReduceOp::AVG;
    check(acmeAllReduce(t.data_ptr(), t.data_ptr(), t.numel(), type, mean ? acmeSum : code, comm, stream.id()));
    return mean ? t.div_(size_) : t;
  }

  AcmeComm* comm;
  c10::Stream stream = runtime()->getNewStream(runtime()->getDevice());
};

}  // namespace

PYBIND11_MODULE(_acme, m) {
  namespace py = pybind11;
  const auto unlocked = py::call_guard<py::gil_scoped_release>();
  py::class_<ProcessGroupAcme, Backend, c10::intrusive_ptr<ProcessGroupAcme>>(m, "ProcessGroupAcme")
      .def(py::init([](const std::string& id, int rank, int size) {
        py::gil_scoped_release unlock;
        return c10::make_intrusive<ProcessGroupAcme>(id, rank, size);
      }))
      // Like ncclCommSplit, this hangs unless every rank of the parent calls it.
      .def("perform_nocolor_split", [](ProcessGroupAcme& self, py::handle) { self.barrier({}); }, unlocked);
}
