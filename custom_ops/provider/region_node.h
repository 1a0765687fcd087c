// A region's node as ONNX Runtime shows it to Compile.
//
// A plan refers to positions on the node in the file. ONNX Runtime wraps that node in a fused one,
// whose inputs and outputs it has reordered, merged and thinned out; only names connect the two.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "ort_glue.h"

namespace onnxopt {

class RegionNode {
 public:
  RegionNode(const ort::OrtGraph* graph, const ort::OrtNode* fused);

  std::string_view plan_text() const;
  std::string_view read(const Plan::Span& span) const;

  // The index on the fused node. An input has none if it is a constant, and an output has none if
  // nothing reads it.
  std::optional<size_t> fused_input(size_t position) const;
  std::optional<size_t> fused_output(size_t position) const;
  size_t fused_output_count() const { return fused_outputs_.size(); }

  // The input at `position`, which must be a constant initializer.
  Tensor constant(size_t position) const;

 private:
  using Values = std::vector<const ort::OrtValueInfo*>;  // null for an omitted one

  std::string_view bytes(size_t position) const;

  Values inputs_, outputs_, fused_inputs_, fused_outputs_;
};

}  // namespace onnxopt
