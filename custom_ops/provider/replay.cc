#include "replay.h"

#include <algorithm>

namespace onnxopt {

using namespace cuda;

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
              "the driver reads a 32-bit argument from the start of its 64-bit slot");

Replay::Replay(Schedule evaluated, const Program& program)
    : schedule(std::move(evaluated)),
      program_(program),
      users_(schedule.base_count()),
      stale_(schedule.launches.size()) {
  size_t most = 0;
  for (size_t i = 0; i < schedule.launches.size(); ++i) {
    const Schedule::Launch& launch = schedule.launches[i];
    most = std::max(most, launch.arguments.size() + program[launch.kernel].null_pointers);
    for (const Schedule::Argument& argument : launch.arguments) {
      if (argument.base != Schedule::kNoBase) users_[argument.base].push_back(i);
    }
  }
  values_.resize(most);
  for (uint64_t& value : values_) value_addresses_.push_back(&value);
}

void Replay::launch(const std::vector<CUdeviceptr>& bases, CUstream stream) {
  if (schedule.launches.empty()) return;
  try {
    if (executable_ == nullptr) {
      build(bases);
    } else if (bases != bases_) {
      update(bases);
    }
    bases_ = bases;
  } catch (...) {
    executable_.reset();  // it may hold old and new pointers, so the next launch starts afresh
    throw;
  }
  driver().GraphLaunch(executable_, stream);
}

// Adding nodes, unlike capturing a stream, cannot be disturbed by what other threads do.
void Replay::build(const std::vector<CUdeviceptr>& bases) {
  graph_.create(driver().GraphCreate, 0u);
  nodes_.assign(schedule.launches.size(), nullptr);
  for (size_t i = 0; i < nodes_.size(); ++i) {
    const CUDA_KERNEL_NODE_PARAMS node = parameters(i, bases);
    const CUgraphNode* previous = i > 0 ? &nodes_[i - 1] : nullptr;
    driver().GraphAddKernelNode(&nodes_[i], graph_, previous, previous ? 1 : 0, &node);
  }
  executable_.create(driver().GraphInstantiate, CUgraph{graph_}, 0ull);
}

// Launches that are already enqueued keep the pointers that they had.
void Replay::update(const std::vector<CUdeviceptr>& bases) {
  std::fill(stale_.begin(), stale_.end(), false);
  for (size_t base = 0; base < bases.size(); ++base) {
    if (bases[base] == bases_[base]) continue;
    for (const size_t launch : users_[base]) stale_[launch] = true;
  }
  for (size_t i = 0; i < nodes_.size(); ++i) {
    if (!stale_[i]) continue;
    const CUDA_KERNEL_NODE_PARAMS node = parameters(i, bases);
    driver().GraphExecKernelNodeSetParams(executable_, nodes_[i], &node);
  }
}

CUDA_KERNEL_NODE_PARAMS Replay::parameters(size_t index, const std::vector<CUdeviceptr>& bases) {
  const Schedule::Launch& launch = schedule.launches[index];
  const Program::Kernel& kernel = program_[launch.kernel];
  auto value = values_.begin();
  for (const Schedule::Argument& argument : launch.arguments) {
    *value++ = argument.value + (argument.base == Schedule::kNoBase ? 0 : bases[argument.base]);
  }
  std::fill(value, values_.end(), 0);

  CUDA_KERNEL_NODE_PARAMS node{};
  node.func = kernel.function;
  node.gridDimX = launch.blocks;
  node.blockDimX = kernel.threads;
  node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1;
  node.sharedMemBytes = kernel.shared_bytes;
  node.kernelParams = value_addresses_.data();
  return node;
}

}  // namespace onnxopt
