// Gives every CPU operator a CUDA kernel, which checks the devices and runs it on the same memory.
#include <ATen/EmptyTensor.h>
#include <torch/library.h>

#include <set>

#include "device.h"

namespace simulated {
namespace {

using Names = std::set<std::string>;

// These only describe memory, and their CPU kernels work on any tensor.
const Names kViews{"as_strided", "view",    "_reshape_alias", "unfold",   "view_as_real",
                   "view_as_complex", "resize_", "set_",           "is_set_to"};
// These choose a kernel by the device themselves, and have none under the CPU's key.
const Names kChooseTheirKernel{"copy_", "convolution", "convolution_backward"};
// The host needs the answer, or the size of the result.
const Names kReadBack{"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount",
                      "_unique", "_unique2", "unique_dim", "unique_consecutive"};
const Names kTakeCpuIndices{"index", "index_put_", "_index_put_impl_"};

std::string short_name(const std::string& name) { return name.substr(std::strlen("aten::")); }

// A CPU tensor that views a device tensor's memory, and does not keep it alive.
at::Tensor host_view(const at::Tensor& tensor) {
  c10::DataPtr memory(tensor.storage().mutable_data(), at::kCPU);
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(memory));
  auto view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(
      tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return view;
}

// One call of an operator on the device.
class Call {
 public:
  Call(const c10::OperatorHandle& op, Arguments given)
      : op_(op), name_(short_name(op.schema().name())), given_(std::move(given)) {
    for (size_t place = 0; place < given_.size(); place++) {
      on_host_.push_back(to_host(given_[place], op.schema().arguments()[place]));
    }
  }

  void run(Arguments* stack) {
    c10::DeviceGuard guard(*device_);
    DeviceIndex device = current_device();
    if (name_ == "copy_") check_copy(device);
    if (kReadBack.contains(name_) || indexes_by_mask()) wait_for_result(device);

    // Rule: a capture sees only its own device. Work on another runs, and is not recorded.
    // (`capture_end` in aten/src/ATen/cuda/CUDAGraph.cpp)
    bool captured = is_capturing(device);
    if (captured) std::for_each(written_.begin(), written_.end(), undo_after_capture);
    Kernel kernel{op_, on_host_, device, allows_tf32()};
    Arguments results = launch(kernel);
    for (auto& [tensor, filled] : resized_) {
      tensor.resize_(filled.sizes());
      filled.set_(host_view(tensor).copy_(filled));
    }
    for (size_t place = 0; place < results.size(); place++) {
      stack->push_back(to_device(results[place], op_.schema().returns()[place]));
    }
    if (captured) record(std::move(kernel), std::move(outputs_));
  }

 private:
  static bool allows_tf32() {
    auto precision = at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL);
    return precision == at::Float32Precision::TF32;
  }

  bool indexes_by_mask() const {
    if (name_ != "index") return false;
    auto is_mask = [](auto& index) { return index && index->is_cuda() && index->dtype() == at::kBool; };
    return std::ranges::any_of(given_[1].toOptionalTensorVector(), is_mask);
  }

  // Rules: a copy to or from the host waits unless it is non-blocking, and a capture refuses
  // one whose host memory is not pinned. (`copy_kernel_cuda` in aten/src/ATen/native/cuda/Copy.cu)
  void check_copy(DeviceIndex device) const {
    const at::Tensor& to = given_[0].toTensor();
    const at::Tensor& from = given_[1].toTensor();
    if (to.is_cuda() == from.is_cuda()) return;
    TORCH_CHECK(
        !is_capturing(device) || is_pinned((to.is_cpu() ? to : from).storage().data()),
        "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor "
        "is pinned.");
    bool non_blocking = given_[2].toBool();
    if (!non_blocking) wait_for_result(device);
  }

  // Rule: only a copy crosses devices (CUDA semantics, at its top), though a kernel can take a
  // CPU scalar (`allow_cpu_scalars` in ATen/TensorIterator.h).
  void check_device(const at::Tensor& tensor, const c10::Argument& argument) {
    bool fits = !device_ || *device_ == tensor.device();
    if (tensor.is_cpu()) {
      // A fused optimizer's kernel reads its step counts on the device. (torch/optim/adam.py)
      bool is_scalar = tensor.dim() == 0 && argument.name() != "state_steps";
      fits = is_scalar || (kTakeCpuIndices.contains(name_) && argument.name() == "indices");
    }
    TORCH_CHECK(
        fits || name_ == "copy_", "Expected all tensors to be on the same device, but `",
        argument.name(), "` of ", name_, " is on ", tensor.device());
  }

  at::Tensor to_host(const at::Tensor& tensor, const c10::Argument& argument) {
    if (!tensor.defined()) return tensor;
    check_device(tensor, argument);
    if (tensor.is_cpu()) return tensor;
    device_ = tensor.device();
    bool writes = argument.alias_info() && argument.alias_info()->isWrite();
    if (writes && tensor.numel() == 0) {  // an `out` argument, which the kernel will resize
      at::Tensor filled = at::empty(tensor.sizes(), tensor.options().device(at::kCPU));
      return resized_.emplace_back(tensor, filled).second;
    }
    // BatchNorm's schema does not say that it writes its running statistics.
    if (writes || argument.name().starts_with("running_")) return written_.emplace_back(host_view(tensor));
    return host_view(tensor);
  }

  c10::IValue to_host(const c10::IValue& value, const c10::Argument& argument) {
    if (value.isTensor()) return to_host(value.toTensor(), argument);
    if (value.isTensorList()) {
      c10::List<at::Tensor> tensors;
      for (auto& tensor : value.toTensorVector()) tensors.push_back(to_host(tensor, argument));
      return tensors;
    }
    if (value.isOptionalTensorList()) {
      c10::List<std::optional<at::Tensor>> tensors;
      for (auto& tensor : value.toOptionalTensorVector()) {
        tensors.push_back(tensor ? to_host(*tensor, argument) : tensor);
      }
      return tensors;
    }
    if (value.isDevice()) {
      device_ = value.toDevice();
      return c10::Device(at::kCPU);
    }
    return value;
  }

  at::Tensor to_device(const at::Tensor& result) {
    if (!result.defined()) return outputs_.emplace_back();
    at::Tensor tensor = at::empty_like(result, result.options().device(*device_));
    outputs_.push_back(host_view(tensor).copy_(result));
    return tensor;
  }

  c10::IValue to_device(const c10::IValue& result, const c10::Argument& declared) {
    if (declared.alias_info()) {  // as an in-place operator returns its argument
      outputs_.emplace_back();
      auto& arguments = op_.schema().arguments();
      auto aliased = std::ranges::find_if(arguments, [&](const c10::Argument& argument) {
        return argument.alias_info() && *argument.alias_info() == *declared.alias_info();
      });
      return given_.at(aliased - arguments.begin());
    }
    if (result.isTensor()) return to_device(result.toTensor());
    if (result.isTensorList()) {
      c10::List<at::Tensor> tensors;
      for (auto& tensor : result.toTensorVector()) tensors.push_back(to_device(tensor));
      return tensors;
    }
    return result;
  }

  const c10::OperatorHandle& op_;
  std::string name_;
  Arguments given_;
  Arguments on_host_;
  std::optional<c10::Device> device_;
  std::vector<at::Tensor> written_;
  std::vector<std::pair<at::Tensor, at::Tensor>> resized_;
  std::vector<at::Tensor> outputs_;  // where each tensor of the result went, if it is a new one
};

void run_on_host(const c10::OperatorHandle& op, Arguments* stack) {
  start_driver();
  Call(op, torch::jit::pop(*stack, op.schema().arguments().size())).run(stack);
}

void run_as_view(const c10::OperatorHandle& op, Arguments* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

const c10::DispatchKeySet kCudaKey(c10::DispatchKey::CUDA);

at::Tensor new_empty(
    at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
    std::optional<at::Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(
      size, device_allocator(), kCudaKey, c10::dtype_or_default(dtype), format);
}

at::Tensor new_empty_strided(
    at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
    std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(
      size, stride, device_allocator(), kCudaKey, c10::dtype_or_default(dtype));
}

}  // namespace

void register_operators() {
  auto& library = *new torch::Library(
      torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  library.impl("empty.memory_format", new_empty);
  library.impl("empty_strided", new_empty_strided);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (auto& full_name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(full_name);
    if (!op || !full_name.name.starts_with("aten::")) continue;
    std::string name = short_name(full_name.name);
    if (name == "empty" || name == "empty_strided") continue;
    if (!op->hasKernelForDispatchKey(c10::DispatchKey::CPU) && !kChooseTheirKernel.contains(name)) continue;
    library.impl(
        c10::toString(full_name).c_str(),
        kViews.contains(name) ? torch::CppFunction::makeFromBoxedFunction<&run_as_view>()
                              : torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}

}  // namespace simulated
