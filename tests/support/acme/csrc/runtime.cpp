// Devices, streams, events and memory, with the rules of CUDA's.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <bit>
#include <cstring>
#include <map>
#include <random>
#include <set>
#include <thread>

#include "streams.h"

namespace acme {
namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kMostDevices = 8;

thread_local DeviceIndex current_device = 0;
thread_local int current_streams[kMostDevices];
std::atomic<bool> has_context[kMostDevices];

int device_count() {
  const char* count = getenv("ACME_DEVICES");
  return count ? std::min(atoi(count), kMostDevices) : 4;
}

Stream stream_of(Device device, int index) {
  DeviceIndex own = device.has_index() ? device.index() : current_device;
  return Stream(Stream::UNSAFE, Device(kType, own), own * kStreamsPerDevice + index);
}

struct Event {
  Queue* queue;
  uint64_t position;
};

// A freed block is reused at once on its own stream, so it is safe only in that stream's order.
class Allocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    Device device(kType, current_device);
    if (!bytes) return {nullptr, device};
    std::lock_guard lock(mutex_);
    Queue* own = &current_queue(current_device);
    size_t size = std::bit_ceil(std::max<size_t>(bytes, 64));
    auto& spare = spare_[{own, size}];
    Block* block = spare.empty() ? new Block{aligned_alloc(64, size), size, own} : spare.back();
    if (!spare.empty()) spare.pop_back();
    // A kernel on another stream that still reads a reused block gets wrong numbers.
    own->submit([data = block->data, bytes] { memset(data, 0xFF, bytes); });
    return {block->data, block, release, device};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    current_queue(current_device).submit([=] { memcpy(to, from, bytes); });
  }

  void record(const c10::DataPtr& memory, Queue* user) {
    std::lock_guard lock(mutex_);
    if (memory.get_deleter() == release) static_cast<Block*>(memory.get_context())->users.insert(user);
  }

  static Allocator& instance() {
    static auto* allocator = new Allocator;
    return *allocator;
  }

 private:
  struct Block {
    void* data;
    size_t size;
    Queue* queue;
    std::set<Queue*> users = {};
  };

  static void release(void* context) {
    auto* block = static_cast<Block*>(context);
    std::lock_guard lock(instance().mutex_);
    block->users.erase(block->queue);
    if (block->users.empty()) {
      instance().spare_[{block->queue, block->size}].push_back(block);
      return;
    }
    Queue* user = block->users.extract(block->users.begin()).value();
    user->submit([block] { release(block); });
  }

  std::mutex mutex_;
  std::map<std::pair<Queue*, size_t>, std::vector<Block*>> spare_;
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return {kType, current_device}; }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count(), "there is no device ", device);
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device old = getDevice();
    setDevice(device);
    return old;
  }

  Stream getStream(Device device) const override {
    return stream_of(device, current_streams[device.has_index() ? device.index() : current_device]);
  }
  Stream getDefaultStream(Device device) const override { return stream_of(device, 0); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<unsigned> made;
    return stream_of(device, 1 + made++ % (kStreamsPerDevice - 1));
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream stream) const override {
    Stream old = getStream(stream.device());
    current_streams[stream.device_index()] = stream.id() % kStreamsPerDevice;
    return old;
  }
  bool queryStream(const Stream& stream) const override {
    return queue(stream.id()).reached(queue(stream.id()).position());
  }
  void synchronizeStream(const Stream& stream) const override {
    queue(stream.id()).await(queue(stream.id()).position());
  }
  void synchronizeDevice(DeviceIndex device) const override {
    for (int i = 0; i < kStreamsPerDevice; ++i) synchronizeStream(stream_of({kType, device}, i));
  }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const Stream& stream) const override {
    Allocator::instance().record(memory, &queue(stream.id()));
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = {&queue(stream.id()), queue(stream.id()).position()};
  }
  void block(void* event, const Stream& stream) const override {
    if (event) queue(stream.id()).submit([e = *static_cast<Event*>(event)] { e.queue->await(e.position); });
  }
  void synchronizeEvent(void* event) const override {
    if (auto* e = static_cast<Event*>(event)) e->queue->await(e->position);
  }
  // As on CUDA, these two leave a context on whichever device is the thread's.
  bool queryEvent(void* event) const override {
    has_context[current_device] = true;
    auto* e = static_cast<Event*>(event);
    return !e || e->queue->reached(e->position);
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    has_context[current_device] = true;
    delete static_cast<Event*>(event);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count() > 0; }
  bool hasPrimaryContext(DeviceIndex device) const override { return has_context[device]; }
  bool isPinnedPtr(const void*) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    DeviceIndex usual = std::exchange(current_device, storage.device().index());
    c10::DataPtr memory = Allocator::instance().allocate(bytes);
    if (size_t kept = std::min(bytes, storage.nbytes())) {
      Allocator::instance().copy_data(memory.get(), storage.data(), kept);
    }
    current_device = usual;
    storage.set_data_ptr_noswap(std::move(memory));
    storage.set_nbytes(bytes);
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);
[[maybe_unused]] const bool registered = [] {
  c10::SetAllocator(kType, &Allocator::instance());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

}  // namespace

void Queue::submit(std::function<void()> kernel) {
  std::lock_guard lock(mutex_);
  ++submitted_;
  if (!std::exchange(served_, true)) std::thread([this] { serve(); }).detach();
  kernels_.push_back(std::move(kernel));
  changed_.notify_all();
}

uint64_t Queue::position() {
  std::lock_guard lock(mutex_);
  return submitted_;
}

bool Queue::reached(uint64_t position) {
  std::lock_guard lock(mutex_);
  return finished_ >= position;
}

void Queue::await(uint64_t position) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return finished_ >= position; });
}

void Queue::serve() {
  pthread_setname_np(pthread_self(), "acme-stream");
  std::minstd_rand random(reinterpret_cast<uintptr_t>(this));
  std::unique_lock lock(mutex_);
  for (bool idle = true;; idle = kernels_.empty()) {
    // The thread does not linger, where it would count as a backend's leak.
    served_ = changed_.wait_for(lock, std::chrono::milliseconds(200), [&] { return !kernels_.empty(); });
    if (!served_) return;
    auto kernel = std::move(kernels_.front());
    kernels_.pop_front();
    lock.unlock();
    // The host, and the other streams, get ahead of one that was idle.
    if (idle) std::this_thread::sleep_for(std::chrono::microseconds(random() % 400));
    std::exchange(kernel, nullptr)();
    lock.lock();
    ++finished_;
    changed_.notify_all();
  }
}

Queue& queue(int64_t stream) {
  static auto* queues = new Queue[kMostDevices * kStreamsPerDevice];
  return queues[stream];
}

Queue& current_queue(int device) {
  has_context[device] = true;
  return queue(device * kStreamsPerDevice + current_streams[device]);
}

}  // namespace acme

extern "C" {

int acmeDeviceCount() { return acme::device_count(); }

int acmeHasContext(int device) { return acme::has_context[device]; }

void acmeSleep(double seconds) {
  auto sleep = [=] { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); };
  acme::current_queue(acme::current_device).submit(sleep);
}
}
