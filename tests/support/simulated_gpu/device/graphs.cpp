// CUDA Graphs. The rules are from CUDA semantics, "CUDA Graphs".
#include <torch/library.h>

#include <map>
#include <ranges>

#include "device.h"

namespace simulated {
namespace {

struct Node {
  Kernel kernel;
  std::vector<at::Tensor> outputs;
};

struct Graph {
  int64_t pool;
  std::vector<Node> nodes;
};

struct Capture {
  Graph& graph;
  DeviceIndex device;
  at::Tensor generator_state;
  std::vector<std::pair<at::Tensor, at::Tensor>> overwritten;  // each with the values that it had
};

auto& graphs = *new std::map<int64_t, Graph>;
std::optional<Capture> capture;  // Rule: only one is under way in a process.

std::vector<at::Tensor> tensors_in(const Arguments& results) {
  std::vector<at::Tensor> tensors;
  for (auto& result : results) {
    if (result.isTensor()) tensors.push_back(result.toTensor());
    if (result.isTensorList()) std::ranges::copy(result.toTensorVector(), std::back_inserter(tensors));
  }
  return tensors;
}

}  // namespace

bool is_capturing(DeviceIndex device) { return capture && capture->device == device; }

int64_t capture_pool(DeviceIndex device) { return is_capturing(device) ? capture->graph.pool : kNoPool; }

void undo_after_capture(const at::Tensor& written) {
  capture->overwritten.emplace_back(written, written.clone());
}

void record(Kernel kernel, std::vector<at::Tensor> outputs) {
  capture->graph.nodes.push_back({std::move(kernel), std::move(outputs)});
}

extern "C" {
int is_capturing_here() { return is_capturing(current_device()); }

void begin_capture(int number, int pool) {
  retain_pool(pool);
  DeviceIndex device = current_device();
  capture.emplace(Capture{graphs[number] = {pool}, device, default_generator(device).get_state()});
}

// Rule: captured work does not run. Here it has run, to give the shapes, so its effects are
// undone and its results are spoiled. Returns the number of kernels.
int end_capture() {
  Capture ended = std::move(*capture);
  capture.reset();
  for (auto& [tensor, values] : ended.overwritten | std::views::reverse) tensor.copy_(values);
  default_generator(ended.device).set_state(ended.generator_state);
  spoil_blocks_of_capture();
  return ended.graph.nodes.size();
}

void reset_graph(int number) { release_pool(graphs.extract(number).mapped().pool); }
}

// Rule: a replay runs the same kernels, with the same arguments, on the same addresses.
// It is an operator, so that a kernel's error reaches Python.
TORCH_LIBRARY_FRAGMENT(simulated_gpu, library) {
  library.def("replay", [](int64_t number) {
    for (Node& node : graphs.at(number).nodes) {
      std::vector<at::Tensor> results = tensors_in(launch(node.kernel));
      for (size_t place = 0; place < results.size(); place++) {
        if (node.outputs[place].defined()) node.outputs[place].copy_(results[place]);
      }
    }
  });
}

}  // namespace simulated
