// What the parts of the simulated device know of each other. README.md has the overview.
// The `extern "C"` functions in each part are called from Python, and never throw.
#pragma once

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace simulated {

using Arguments = torch::jit::Stack;
using DeviceIndex = c10::DeviceIndex;

constexpr DeviceIndex kDevices = 2;
constexpr int64_t kNoPool = 0;

// driver.cpp
void start_driver();
bool driver_has_started();
DeviceIndex current_device();
void enqueue(DeviceIndex device, double seconds);
void wait_for_result(DeviceIndex device);

// memory.cpp
void register_allocators();
c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* address);
void retain_pool(int64_t pool);
void release_pool(int64_t pool);
void spoil_blocks_of_capture();

// kernels.cpp
struct Kernel {
  c10::OperatorHandle op;
  Arguments arguments;  // with CPU tensors that view the device's memory
  DeviceIndex device;
  bool tf32;
};
Arguments launch(const Kernel& kernel);
at::Generator& default_generator(DeviceIndex device);

// dispatch.cpp
void register_operators();

// graphs.cpp
bool is_capturing(DeviceIndex device);
int64_t capture_pool(DeviceIndex device);
void undo_after_capture(const at::Tensor& written);
void record(Kernel kernel, std::vector<at::Tensor> outputs);

}  // namespace simulated
