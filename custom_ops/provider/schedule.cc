#include "schedule.h"

#include <algorithm>

#include "error.h"

namespace onnxopt {
namespace {

[[noreturn]] void overflow() { refuse("the inputs are too large: a size does not fit in 64 bits"); }

int64_t checked_add(int64_t a, int64_t b) {
  int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) overflow();
  return sum;
}

int64_t checked_multiply(int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) overflow();
  return product;
}

int64_t floor_divide(int64_t a, int64_t b) {
  if (b == 0) return 0;
  if (b == -1) return checked_multiply(a, -1);  // the one quotient that can overflow
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

int64_t apply_rule(const Plan::SizeRule& rule, const std::vector<int64_t>& earlier,
                   const std::vector<ShapeView>& shapes) {
  using Rule = Plan::SizeRule;
  if (rule.op == Rule::kConst) return rule.a;
  if (rule.op == Rule::kDim) return shapes[rule.a].dims[rule.b];
  const int64_t a = earlier[rule.a], b = earlier[rule.b];
  if (rule.op == Rule::kAdd) return checked_add(a, b);
  if (rule.op == Rule::kMul) return checked_multiply(a, b);
  if (rule.op == Rule::kFloorDiv) return floor_divide(a, b);
  return rule.op == Rule::kMin ? std::min(a, b) : std::max(a, b);
}

template <class Dims>
std::string shape_text(const Dims& dims) {
  std::string text;
  for (const int64_t dim : dims) text += (text.empty() ? "" : ", ") + std::to_string(dim);
  return "[" + text + "]";
}

bool same_shape(const Shape& a, const ShapeView& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end());
}

Shape shape_of(const Plan::Port& port, const std::vector<int64_t>& sizes) {
  Shape shape;
  for (const Plan::Size size : port.shape) shape.push_back(sizes[size]);
  return shape;
}

// Returns the value of every size, for inputs that the plan accepts.
std::vector<int64_t> evaluate(const Plan& plan, const std::vector<ShapeView>& shapes) {
  for (size_t i = 0; i < plan.inputs.size(); ++i) {
    const Plan::Port& port = plan.inputs[i];
    if (shapes[i].rank != port.shape.size()) {
      refuse("input '" + port.name + "' has rank " + std::to_string(shapes[i].rank) +
             ", expected " + std::to_string(port.shape.size()));
    }
  }
  std::vector<int64_t> sizes;
  sizes.reserve(plan.sizes.size());
  for (const Plan::SizeRule& rule : plan.sizes) sizes.push_back(apply_rule(rule, sizes, shapes));
  for (size_t i = 0; i < plan.inputs.size(); ++i) {
    if (const Shape expected = shape_of(plan.inputs[i], sizes); !same_shape(expected, shapes[i])) {
      refuse("input '" + plan.inputs[i].name + "' has shape " + shape_text(shapes[i]) +
             ", expected " + shape_text(expected));
    }
  }
  for (const Plan::Check& check : plan.checks) {
    if (sizes[check.size] < 0) refuse(check.message);
  }
  return sizes;
}

int64_t tensor_bytes(const Plan::Port& port, const Shape& shape) {
  int64_t bytes = port.element_bytes;
  for (const int64_t dim : shape) {
    if (dim < 0) refuse("tensor '" + port.name + "' would have the shape " + shape_text(shape));
    bytes = checked_multiply(bytes, dim);
  }
  return bytes;
}

int64_t within_32_bits(int64_t value, const char* what) {
  if (value < INT32_MIN || value > INT32_MAX) {
    refuse(std::string("the inputs are too large: ") + what + " of " + std::to_string(value) +
           " does not fit in 32 bits; use a smaller batch");
  }
  return value;
}

// Where a buffer is.
struct Extent {
  size_t base;
  int64_t offset, bytes;
};

Schedule::Argument resolve(const Plan::Argument& argument, const std::vector<int64_t>& sizes,
                           const std::vector<Extent>& buffers) {
  using Argument = Plan::Argument;
  if (argument.type == Argument::kF32) {
    return {Schedule::kNoBase, static_cast<int64_t>(argument.value)};
  }
  const int64_t value = sizes[argument.value];
  if (argument.type == Argument::kI64) return {Schedule::kNoBase, value};
  if (argument.type == Argument::kI32) {
    return {Schedule::kNoBase, within_32_bits(value, "a kernel's argument")};
  }
  const Extent& buffer = buffers[argument.buffer];
  // A view of an empty tensor may start anywhere, since nothing of it is read.
  if (buffer.bytes == 0) return {buffer.base, buffer.offset};
  if (value < 0 || value > buffer.bytes) {
    refuse_plan("offset " + std::to_string(value) + " is outside a buffer of " +
                std::to_string(buffer.bytes) + " bytes");
  }
  return {buffer.base, buffer.offset + value};
}

}  // namespace

int64_t Layout::add(int64_t bytes) {
  constexpr int64_t kAlignment = 256;
  if (bytes < 0) refuse_plan("a buffer has a negative size");
  const int64_t offset = bytes_;
  bytes_ = checked_add(offset, checked_add(bytes, kAlignment - 1) / kAlignment * kAlignment);
  return offset;
}

ConstantLayout::ConstantLayout(const Plan& plan) {
  for (const Plan::Span& span : plan.constants) offsets.push_back(layout.add(span.length));
}

Schedule::Schedule(const Plan& plan, const std::vector<ShapeView>& input_shapes) {
  const std::vector<int64_t> sizes = evaluate(plan, input_shapes);

  std::vector<Extent> by_kind[Plan::Buffer::kFault + 1];
  for (const auto kind : {Plan::Buffer::kInput, Plan::Buffer::kOutput}) {
    for (const Plan::Port& port : kind == Plan::Buffer::kInput ? plan.inputs : plan.outputs) {
      shapes.push_back(shape_of(port, sizes));
      bytes.push_back(tensor_bytes(port, shapes.back()));
      by_kind[kind].push_back({shapes.size() - 1, 0, bytes.back()});
    }
  }
  const ConstantLayout constants(plan);
  for (size_t i = 0; i < plan.constants.size(); ++i) {
    by_kind[Plan::Buffer::kConstant].push_back(
        {constant_base(), constants.offsets[i], static_cast<int64_t>(plan.constants[i].length)});
  }
  const int64_t flags = scratch.add(plan.faults.size() * kFlagStride);
  for (size_t i = 0; i < plan.faults.size(); ++i) {
    by_kind[Plan::Buffer::kFault].push_back(
        {scratch_base(), flags + static_cast<int64_t>(i * kFlagStride), sizeof(int32_t)});
  }
  std::vector<Extent>& pieces = by_kind[Plan::Buffer::kScratch];
  pieces.resize(plan.scratch.size());
  const auto place_pieces = [&](bool zeroed) {
    for (size_t i = 0; i < pieces.size(); ++i) {
      const int64_t length = sizes[plan.scratch[i]];
      if (plan.zeroed[i] == zeroed) pieces[i] = {scratch_base(), scratch.add(length), length};
    }
  };
  place_pieces(/*zeroed=*/true);
  zeroed_bytes = scratch.bytes();
  place_pieces(/*zeroed=*/false);

  std::vector<Extent> buffers;
  buffers.reserve(plan.buffers.size());
  for (const Plan::Buffer& buffer : plan.buffers) {
    buffers.push_back(by_kind[buffer.kind][buffer.index]);
  }

  launches.reserve(plan.launches.size());
  for (const Plan::Launch& launch : plan.launches) {
    const int64_t blocks = sizes[launch.blocks];
    if (blocks < 0) refuse_plan("a launch has a negative number of blocks");
    if (blocks == 0) continue;
    launches.push_back(
        {launch.kernel, static_cast<unsigned>(within_32_bits(blocks, "a grid")), {}});
    launches.back().arguments.reserve(launch.arguments.size());
    for (const Plan::Argument& argument : launch.arguments) {
      launches.back().arguments.push_back(resolve(argument, sizes, buffers));
    }
  }
}

bool Schedule::is_for(const std::vector<ShapeView>& input_shapes) const {
  for (size_t i = 0; i < input_shapes.size(); ++i) {
    if (!same_shape(shapes[i], input_shapes[i])) return false;
  }
  return true;
}

}  // namespace onnxopt
