// CUDA graphs.
#include <algorithm>

#include "state.h"

struct CUgraphExec_st {
  CUcontext context;
  CUgraph source;
  std::vector<CUgraphNode_st> nodes;
};

namespace standin {
namespace {

auto& graphs = *new Handles<CUgraph_st>("graphs");
auto& executables = *new Handles<CUgraphExec_st>("executables");

size_t node_index(CUgraph graph, CUgraphNode node) {
  const auto& nodes = graphs[graph]->nodes;
  for (size_t i = nodes.size(); i-- > 0;) {
    if (&nodes[i] == node) return i;
  }
  violation(CUDA_ERROR_INVALID_VALUE, "the node is not in the graph");
}

// Takes the last nodes first wherever the edges allow it, so that a missing edge shows.
void run_nodes(const std::vector<CUgraphNode_st>& nodes) {
  std::vector<bool> done(nodes.size());
  const std::function<void(size_t)> run = [&](size_t i) {
    if (done[i]) return;
    done[i] = true;
    for (const size_t earlier : nodes[i].after) run(earlier);
    nodes[i].run();
  };
  for (size_t i = nodes.size(); i-- > 0;) run(i);
}

}  // namespace

CUgraph new_graph() { return graphs.add(new CUgraph_st); }

extern "C" {

CUresult cuGraphCreate(CUgraph* graph, unsigned) { ENTRY(current_context(); *graph = new_graph()); }

CUresult cuGraphDestroy(CUgraph graph) { ENTRY(graphs.destroy(graph)); }

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                              size_t count, const CUDA_KERNEL_NODE_PARAMS* parameters) {
  ENTRY({
    CUgraphNode_st added{check_launch(*parameters)};
    for (size_t i = 0; i < count; ++i) added.after.push_back(node_index(graph, after[i]));
    *node = &graphs[graph]->nodes.emplace_back(added);
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  ENTRY({
    const auto& nodes = graphs[graph]->nodes;
    *executable =
        executables.add(new CUgraphExec_st{current_context(), graph, {nodes.begin(), nodes.end()}});
  });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) { ENTRY(executables.destroy(executable)); }

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS* parameters) {
  ENTRY({
    const size_t index = node_index(executables[executable]->source, node);
    executable->nodes[index].run = check_launch(*parameters);
  });
}

CUresult cuGraphUpload(CUgraphExec executable, CUstream stream) {
  ENTRY(executables[executable]; find_stream(stream));
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  ENTRY({
    if (executables[executable]->context != current_context() || find_stream(stream)->capture) {
      violation(CUDA_ERROR_INVALID_VALUE, "another context's graph, or a capturing stream");
    }
    enqueue(stream, [nodes = executable->nodes] { run_nodes(nodes); });
  });
}

}  // extern "C"
}  // namespace standin
