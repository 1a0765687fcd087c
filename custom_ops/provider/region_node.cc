#include "region_node.h"

namespace onnxopt {
namespace {

using ort::OrtValueInfo;

std::string_view value_name(const OrtValueInfo* value) {
  return value ? get<const char*>(ort::GetValueInfoName, value) : "";
}

std::optional<size_t> find_by_name(const OrtValueInfo* value,
                                   const std::vector<const OrtValueInfo*>& among) {
  const std::string_view name = value_name(value);
  for (size_t i = 0; i < among.size() && !name.empty(); ++i) {
    if (value_name(among[i]) == name) return i;
  }
  return std::nullopt;
}

const OrtValueInfo* value_at(const std::vector<const OrtValueInfo*>& values, size_t position) {
  if (position >= values.size()) refuse_plan("the node has no input " + std::to_string(position));
  return values[position];
}

}  // namespace

RegionNode::RegionNode(const ort::OrtGraph* graph, const ort::OrtNode* fused) {
  const auto inputs = [](const ort::OrtNode* node) {
    return get_list<OrtValueInfo>(ort::Node_GetNumInputs, ort::Node_GetInputs, node);
  };
  const auto outputs = [](const ort::OrtNode* node) {
    return get_list<OrtValueInfo>(ort::Node_GetNumOutputs, ort::Node_GetOutputs, node);
  };
  const ort::OrtNode* node =
      get_list<ort::OrtNode>(ort::Graph_GetNumNodes, ort::Graph_GetNodes, graph).at(0);
  inputs_ = inputs(node);
  outputs_ = outputs(node);
  fused_inputs_ = inputs(fused);
  fused_outputs_ = outputs(fused);
}

std::string_view RegionNode::plan_text() const {
  if (inputs_.empty()) refuse_plan("the node has no inputs");
  return bytes(inputs_.size() - 1);
}

std::string_view RegionNode::read(const Plan::Span& span) const {
  return span.within(bytes(span.position));
}

std::optional<size_t> RegionNode::fused_input(size_t position) const {
  return find_by_name(value_at(inputs_, position), fused_inputs_);
}

std::optional<size_t> RegionNode::fused_output(size_t position) const {
  if (position >= outputs_.size()) return std::nullopt;  // trailing outputs may be omitted
  return find_by_name(outputs_[position], fused_outputs_);
}

Tensor RegionNode::constant(size_t position) const {
  const OrtValueInfo* value = value_at(inputs_, position);
  const ort::OrtValue* data = nullptr;
  if (value && get<bool>(ort::ValueInfo_IsConstantInitializer, value)) {
    data = get<const ort::OrtValue*>(ort::ValueInfo_GetInitializerValue, value);
  }
  if (data == nullptr) refuse_plan("input " + std::to_string(position) + " is not a constant");
  return Tensor(data);
}

std::string_view RegionNode::bytes(size_t position) const {
  const Tensor tensor = constant(position);
  if (tensor.dtype != ort::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8) {
    refuse_plan("input " + std::to_string(position) + " is not uint8");
  }
  return {static_cast<const char*>(tensor.data), tensor.bytes};
}

}  // namespace onnxopt
