// The driver: its start, the current device, each device's queue, and the host's waits.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>

#include <chrono>
#include <thread>

#include "device.h"

namespace simulated {
namespace {

bool started = false;
bool forked_after_start = false;
bool waits_raise = false;
double busy_until_s[kDevices] = {};
thread_local DeviceIndex selected_device = 0;

// The same clock as Python's time.monotonic().
double now_s() {
  auto elapsed = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration<double>(elapsed).count();
}

void drain_queue(DeviceIndex device) {
  // Rule: the host may not wait during a capture. (CUDA semantics, "CUDA Graphs", "Constraints")
  TORCH_CHECK(!is_capturing(device), "CUDA error: operation not permitted when stream is capturing");
  std::this_thread::sleep_for(std::chrono::duration<double>(busy_until_s[device] - now_s()));
}

// Every stream of a device is its one queue, so streams never race here.
struct DeviceGuard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return at::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }

  c10::Device getDevice() const override { return {at::kCUDA, selected_device}; }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < kDevices, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) selected_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getStream(device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  bool queryStream(const c10::Stream& stream) const override {
    return busy_until_s[stream.device_index()] <= now_s();
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    wait_for_result(stream.device_index());
  }
  void synchronizeDevice(DeviceIndex device) const override {
    drain_queue(device < 0 ? selected_device : device);
  }

  // Autograd orders streams by these events. One queue is in order already.
  void record(void**, const c10::Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};
C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuard);

}  // namespace

// Rule: a process that is forked after CUDA has started cannot use it.
// (`_lazy_init` in torch/cuda/__init__.py; CUDA semantics, "Device-agnostic code")
void start_driver() {
  TORCH_CHECK(!forked_after_start, "CUDA error: initialization error");
  started = true;
}

bool driver_has_started() { return started; }

DeviceIndex current_device() { return selected_device; }

// Rule: work is queued, and the host goes on. (CUDA semantics, "Asynchronous execution")
// The values are computed at once here. Only the time is queued.
void enqueue(DeviceIndex device, double seconds) {
  busy_until_s[device] = std::max(busy_until_s[device], now_s()) + seconds;
}

// Rule: the sync debug mode sees blocking copies and waits for a stream.
// (`memcpy_and_sync` and `stream_synchronize` in c10/cuda/CUDAFunctions.h)
void wait_for_result(DeviceIndex device) {
  TORCH_CHECK(!waits_raise, "called a synchronizing CUDA operation");
  drain_queue(device);
}

extern "C" {
void install() {
  pthread_atfork(nullptr, nullptr, [] { forked_after_start = started; });
  register_allocators();
  register_operators();
}
void start() { started = true; }
int has_started() { return started; }
int is_in_bad_fork() { return forked_after_start; }
int get_device() { return selected_device; }
void set_device(int device) { selected_device = device; }
int get_waits_raise() { return waits_raise; }
void set_waits_raise(int raise) { waits_raise = raise; }
void keep_busy(int device, double seconds) { enqueue(device, seconds); }
double idle_at_s(int device) { return std::max(busy_until_s[device], now_s()); }
}

}  // namespace simulated

namespace at {

// How the rest of ATen learns that there is a CUDA device.
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return simulated::driver_has_started(); }
  DeviceIndex deviceCount() const override { return simulated::kDevices; }
  int getNumGPUs() const override { return simulated::kDevices; }
  DeviceIndex getCurrentDevice() const override { return simulated::current_device(); }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
  Allocator* getCUDADeviceAllocator() const override { return simulated::device_allocator(); }
  Allocator* getPinnedMemoryAllocator() const override { return simulated::pinned_allocator(); }
  bool isPinnedPtr(const void* address) const override { return simulated::is_pinned(address); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
