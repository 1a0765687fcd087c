#include "region.h"

#include "schedule.h"

namespace onnxopt {

using namespace cuda;

namespace {

void upload_constants(Region& region, const RegionNode& node, const Gpu& gpu) {
  const Plan& plan = region.plan;
  std::vector<std::string_view> pieces;
  for (const Plan::Span& span : plan.constants) pieces.push_back(node.read(span));
  const ConstantLayout constants(plan);
  if (constants.layout.bytes() == 0) return;
  region.constants.reset(gpu.allocate(constants.layout.bytes(), "weights"));
  for (size_t i = 0; i < pieces.size(); ++i) {
    copy_and_wait(region.constants + constants.offsets[i], address_of(pieces[i].data()),
                  pieces[i].size(), kPerThreadStream);
  }
}

void connect_inputs(Region& region, const RegionNode& node, const Gpu& gpu) {
  for (const Plan::Port& port : region.plan.inputs) {
    Region::Input& input = region.inputs.emplace_back();
    input.index = node.fused_input(port.position);
    if (input.index) continue;
    const Tensor tensor = node.constant(port.position);
    check_type(tensor, port);
    input.shape.assign(tensor.shape.begin(), tensor.shape.end());
    if (tensor.bytes > 0) input.data.reset(gpu.allocate(tensor.bytes, "a constant"));
    copy_and_wait(input.data, address_of(tensor.data), tensor.bytes, kPerThreadStream);
  }
}

void connect_outputs(Region& region, const RegionNode& node) {
  std::vector<int> writers(node.fused_output_count());
  for (const Plan::Port& port : region.plan.outputs) {
    region.outputs.push_back(node.fused_output(port.position));
    if (region.outputs.back()) ++writers[*region.outputs.back()];
  }
  for (const int count : writers) {
    if (count != 1) refuse_plan("its outputs are not those of the node");
  }
}

}  // namespace

Region::Region(const RegionNode& node, const Gpu& gpu)
    : plan(Plan::read(node.plan_text())),
      program(plan, gpu, [&](const Plan::Span& span) { return node.read(span); }) {
  connect_outputs(*this, node);
  connect_inputs(*this, node, gpu);
  upload_constants(*this, node, gpu);
}

void check_type(const Tensor& tensor, const Plan::Port& port) {
  if (tensor.dtype != port.dtype) {
    refuse("tensor '" + port.name + "' has the ONNX data type " + std::to_string(tensor.dtype) +
           ", and the plan expects " + std::to_string(port.dtype));
  }
}

}  // namespace onnxopt
