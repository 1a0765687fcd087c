// A plan as docs/plan-format.md defines it. Reading one checks every index within it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace onnxopt {

using Shape = std::vector<int64_t>;

struct ShapeView {
  const int64_t* dims = nullptr;
  size_t rank = 0;

  const int64_t* begin() const { return dims; }
  const int64_t* end() const { return dims + rank; }
};

struct Plan {
  static constexpr int64_t kVersion = 3;
  static constexpr size_t kMaxBytes = size_t{1} << 28;

  using Size = size_t;  // an index into `sizes`

  struct SizeRule {
    enum Operator { kConst, kDim, kAdd, kMul, kFloorDiv, kMin, kMax } op;
    int64_t a, b;
  };

  struct Port {
    size_t position;
    std::string name;
    int dtype;
    int64_t element_bytes;
    std::vector<Size> shape;
  };

  struct Check {
    Size size;
    std::string message;
  };

  struct Span {
    size_t position, offset, length;

    // Returns the span's part of the initializer at `position`, or throws.
    std::string_view within(std::string_view initializer) const;
  };

  struct Buffer {
    enum Kind { kInput, kOutput, kConstant, kScratch, kFault } kind;
    size_t index;
  };

  struct Binary {
    Span code;
    std::string entry;
    unsigned threads, shared_bytes, null_pointers;
    bool waits;  // has `griddepcontrol.wait`, so it allows programmatic dependent launch
  };

  struct Target {
    std::string arch;
    std::vector<Binary> binaries;
  };

  struct Argument {
    enum Type { kPointer, kI32, kI64, kF32 } type;
    size_t value;   // a Size, or a float's bits
    size_t buffer;  // of a pointer
  };

  struct Launch {
    size_t kernel;
    Size blocks;
    std::vector<Argument> arguments;
  };

  static Plan read(std::string_view text);

  // Returns the targets that a GPU of this compute capability (86 for sm_86) runs, the best first.
  std::vector<const Target*> targets_for(int capability) const;

  std::vector<SizeRule> sizes;
  std::vector<Port> inputs, outputs;
  std::vector<Check> checks;
  std::vector<Span> constants;
  std::vector<Size> scratch;
  std::vector<bool> zeroed;  // for each scratch buffer
  std::vector<std::string> faults;
  std::vector<Buffer> buffers;
  std::vector<Target> targets;
  std::vector<Launch> launches;  // of all steps, in order
  bool grows = false;            // it extends a KV cache, so each run has a new shape
};

}  // namespace onnxopt
