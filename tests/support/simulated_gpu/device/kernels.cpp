// Runs one kernel: the CPU's, with the device's generator, precision and time.
#include <ATen/CPUGeneratorImpl.h>
#include <torch/library.h>

#include <set>

#include "device.h"

namespace simulated {
namespace {

constexpr int32_t kDroppedByTf32 = 1 << 13;  // float32 has 23 bits of mantissa, and TF32 has 10

double product_s = 0;
bool has_tf32_cores = true;

bool is_matrix_product(const c10::OperatorHandle& op) {
  static const std::set<std::string> names{"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"};
  return names.contains(op.schema().name());
}

bool is_convolution(const c10::OperatorHandle& op) {
  return op.schema().name().starts_with("aten::convolution");
}

// Rule: TF32 rounds a product's factors to 10 bits of mantissa, and sums in float32.
// (CUDA semantics, "TensorFloat-32 (TF32) on Ampere (and later) devices")
void round_factors_to_tf32(const c10::OperatorHandle& op, Arguments& arguments) {
  size_t first = op.schema().name().find("add") == std::string::npos ? 0 : 1;  // after the bias
  for (size_t place : {first, first + 1}) {
    at::Tensor factor = arguments[place].toTensor();
    if (factor.scalar_type() != at::kFloat) continue;
    at::Tensor bits = factor.contiguous().view(at::kInt) + kDroppedByTf32 / 2;
    arguments[place] = at::where(factor.isfinite(), (bits & -kDroppedByTf32).view(at::kFloat), factor);
  }
}

// Rule: each device has a generator of its own. (torch/cuda/random.py)
// CPU kernels draw from the CPU's, so the two trade states while one runs.
struct DrawFromDevice {
  explicit DrawFromDevice(DeviceIndex device) : own(default_generator(device)) { trade(); }
  ~DrawFromDevice() { trade(); }

  void trade() {
    at::Generator cpu = at::detail::getDefaultCPUGenerator();
    at::Tensor state = cpu.get_state();
    cpu.set_state(own.get_state());
    own.set_state(state);
  }

  at::Generator own;
};

}  // namespace

at::Generator& default_generator(DeviceIndex device) {
  static auto& generators = *new std::array<at::Generator, kDevices>{
      at::detail::createCPUGenerator(), at::detail::createCPUGenerator()};
  return generators.at(device);
}

Arguments launch(const Kernel& kernel) {
  c10::impl::ExcludeDispatchKeyGuard below_autograd(
      c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  std::optional<DrawFromDevice> drawing;
  if (kernel.op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace(kernel.device);
  Arguments stack = kernel.arguments;
  bool is_product = is_matrix_product(kernel.op);
  if (is_product && kernel.tf32 && has_tf32_cores) round_factors_to_tf32(kernel.op, stack);
  kernel.op.callBoxed(stack);
  if (is_product || is_convolution(kernel.op)) enqueue(kernel.device, product_s);
  return stack;
}

extern "C" {
void set_product_s(double seconds) { product_s = seconds; }
void set_has_tf32_cores(int has) { has_tf32_cores = has; }
}

TORCH_LIBRARY(simulated_gpu, library) {
  library.def("default_generator", [](int64_t device) { return default_generator(device); });
}

}  // namespace simulated
