#include "replay.h"

#include <algorithm>

#include "error.h"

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

void Replay::launch(const std::vector<CUdeviceptr>& bases, CUstream stream, bool dependent_launch) {
  if (schedule.launches.empty()) return;
  try {
    if (needs_building(bases)) {
      build(bases, dependent_launch);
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

// Scratch moves only when a workspace grows, which is too rare to update the memset node for.
bool Replay::needs_building(const std::vector<CUdeviceptr>& bases) const {
  const size_t scratch = schedule.scratch_base();
  return executable_ == nullptr || (schedule.zeroed_bytes > 0 && bases[scratch] != bases_[scratch]);
}

// Adding nodes, unlike capturing a stream, cannot be disturbed by what other threads do.
void Replay::build(const std::vector<CUdeviceptr>& bases, bool dependent_launch) {
  executable_.reset();
  graph_.create(driver().GraphCreate, 0u);
  nodes_.assign(schedule.launches.size(), nullptr);
  std::vector<size_t> early;  // the launches that start early
  CUgraphNode previous = add_clearing(bases[schedule.scratch_base()]);
  for (size_t i = 0; i < nodes_.size(); ++i) {
    // A kernel can wait only for another kernel, so the first always starts in its turn.
    if (dependent_launch && i > 0 && program_[schedule.launches[i].kernel].waits) {
      early.push_back(i);
      previous = nullptr;
    }
    const CUDA_KERNEL_NODE_PARAMS node = parameters(i, bases);
    driver().GraphAddKernelNode(&nodes_[i], graph_, previous ? &previous : nullptr,
                                previous ? 1 : 0, &node);
    previous = nodes_[i];
  }
  try {
    const CUgraphEdgeData edge{kProgrammaticPort, 0, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC, {}};
    for (const size_t i : early) {
      static const LaterDriver later;
      later.GraphAddDependencies_v2(graph_, &nodes_[i - 1], &nodes_[i], &edge, 1);
    }
    executable_.create(driver().GraphInstantiate, CUgraph{graph_}, 0ull);
  } catch (const Error&) {
    if (early.empty()) throw;
    build(bases, /*dependent_launch=*/false);  // the driver lacks such edges, or refuses them
  }
}

// Returns the node that zeroes the fault flags and the zeroed pieces, or null if there are none.
CUgraphNode Replay::add_clearing(CUdeviceptr scratch) {
  if (schedule.zeroed_bytes == 0) return nullptr;
  CUDA_MEMSET_NODE_PARAMS zeros{};
  zeros.dst = scratch;
  zeros.elementSize = sizeof(uint32_t);
  zeros.width = schedule.zeroed_bytes / zeros.elementSize;
  zeros.height = 1;
  CUcontext context = nullptr;
  driver().CtxGetCurrent(&context);
  CUgraphNode node = nullptr;
  driver().GraphAddMemsetNode(&node, graph_, nullptr, 0, &zeros, context);
  return node;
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
