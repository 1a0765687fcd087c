#include "plan.h"

#include <algorithm>
#include <charconv>
#include <iterator>
#include <limits>

#include "error.h"
#include "json.h"

namespace onnxopt {
namespace {

constexpr size_t kMaxInteger = std::numeric_limits<int64_t>::max();
constexpr size_t kMaxThreads = 1024;
constexpr size_t kMaxSharedBytes = size_t{1} << 30;
constexpr size_t kMaxArguments = 500;  // 4 KiB of parameters, null pointers included
constexpr size_t kMaxNullPointers = 12;

// By ONNX data type. Zero for strings and for numbers that no type has.
constexpr int64_t kElementBytes[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8, 8, 16, 2};

[[noreturn]] void out_of_range(const Json& json) {
  refuse_plan(std::string("'") + json.field() +
              "' is out of range: " + std::to_string(json.integer()));
}

// Reads an integer from 0 up to, and without, `limit`.
size_t below(const Json& json, size_t limit) {
  const int64_t value = json.integer();
  if (value < 0 || static_cast<size_t>(value) >= limit) out_of_range(json);
  return value;
}

// Reads one of `names`, which are in the order of the enumeration.
template <class Enum>
Enum one_of(const Json& json, std::initializer_list<std::string_view> names) {
  const std::string name = json.string();
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) refuse_plan(std::string("unknown '") + json.field() + "': " + name);
  return static_cast<Enum>(found - names.begin());
}

template <class Read>
auto list_of(const Json& json, const Read& read) {
  std::vector<decltype(read(json))> items;
  for (const Json& item : json.items()) items.push_back(read(item));
  return items;
}

Plan::Port read_port(const Json& json, size_t sizes) {
  const size_t dtype = below(json["dtype"], std::size(kElementBytes));
  if (kElementBytes[dtype] == 0) out_of_range(json["dtype"]);
  return {below(json["position"], kMaxInteger), json["name"].string(), static_cast<int>(dtype),
          kElementBytes[dtype],
          list_of(json["shape"], [&](const Json& size) { return below(size, sizes); })};
}

// Reads the rule that comes after those already in `plan`.
Plan::SizeRule read_size_rule(const Json& json, const Plan& plan) {
  using Rule = Plan::SizeRule;
  const std::vector<Json> parts = json.items();
  if (parts.size() != 3) refuse_plan("a size does not have three parts");
  const auto op =
      one_of<Rule::Operator>(parts[0], {"const", "dim", "add", "mul", "floordiv", "min", "max"});
  if (op == Rule::kDim) {
    below(parts[2], plan.inputs[below(parts[1], plan.inputs.size())].shape.size());
  } else if (op != Rule::kConst) {
    below(parts[1], plan.sizes.size());
    below(parts[2], plan.sizes.size());
  }
  return {op, parts[1].integer(), parts[2].integer()};
}

Plan::Span read_span(const Json& json) {
  return {below(json["position"], kMaxInteger), below(json["offset"], kMaxInteger),
          below(json["length"], kMaxInteger)};
}

Plan::Buffer read_buffer(const Json& json, const Plan& plan) {
  const auto kind =
      one_of<Plan::Buffer::Kind>(json["kind"], {"input", "output", "constant", "scratch", "fault"});
  const size_t counts[] = {plan.inputs.size(), plan.outputs.size(), plan.constants.size(),
                           plan.scratch.size(), plan.faults.size()};
  return {kind, below(json["index"], counts[kind])};
}

Plan::Binary read_binary(const Json& json) {
  const auto at_most = [&](const char* key, size_t most) {
    return static_cast<unsigned>(below(json[key], most + 1));
  };
  if (json["threads"].integer() == 0) out_of_range(json["threads"]);
  const std::optional<Json> waits = json.find("waits");
  return {read_span(json["code"]),
          json["entry"].string(),
          at_most("threads", kMaxThreads),
          at_most("shared_bytes", kMaxSharedBytes),
          at_most("null_pointers", kMaxNullPointers),
          waits && waits->boolean()};
}

Plan::Target read_target(const Json& json) {
  return {json["arch"].string(), list_of(json["binaries"], read_binary)};
}

Plan::Argument read_argument(const Json& json, const Plan& plan) {
  using Argument = Plan::Argument;
  const auto type = one_of<Argument::Type>(json["type"], {"pointer", "i32", "i64", "f32"});
  return {type, below(json["value"], type == Argument::kF32 ? size_t{1} << 32 : plan.sizes.size()),
          type == Argument::kPointer ? below(json["buffer"], plan.buffers.size()) : 0};
}

Plan::Launch read_launch(const Json& json, const Plan& plan, size_t kernels) {
  Plan::Launch launch{
      below(json["kernel"], kernels), below(json["blocks"], plan.sizes.size()),
      list_of(json["arguments"], [&](const Json& item) { return read_argument(item, plan); })};
  if (launch.arguments.size() > kMaxArguments) refuse_plan("a launch has too many arguments");
  return launch;
}

// Returns 86 for ("sm_86", "sm_"), and 0 for an `arch` of another form.
int arch_number(std::string_view arch, std::string_view prefix) {
  if (arch.substr(0, prefix.size()) != prefix) return 0;
  const char* end = arch.data() + arch.size();
  int number = 0;
  return std::from_chars(arch.data() + prefix.size(), end, number).ptr == end ? number : 0;
}

bool cubin_runs(int sm, int capability) {
  constexpr int kJetsonOrin = 87, kHopper = 90;
  // From Hopper on, Triton uses instructions that one architecture alone has.
  if (capability >= kHopper || capability == kJetsonOrin || sm == kJetsonOrin) {
    return sm == capability;
  }
  return sm / 10 == capability / 10 && sm <= capability;
}

// Higher is better, and 0 cannot run.
int fitness(std::string_view arch, int capability) {
  if (const int sm = arch_number(arch, "sm_"); sm > 0) {
    return cubin_runs(sm, capability) ? capability + sm : 0;
  }
  const int ptx = arch_number(arch, "compute_");
  return ptx > 0 && ptx <= capability ? ptx : 0;
}

}  // namespace

Plan Plan::read(std::string_view text) {
  if (text.size() > kMaxBytes) refuse_plan("it is over 256 MiB");
  const Json json = Json::parse(text);
  if (const int64_t version = json["version"].integer(); version < 1 || version > kVersion) {
    refuse("the plan has format version " + std::to_string(version) +
           ", and this provider reads 1 to " + std::to_string(kVersion) +
           "; upgrade onnxopt, or optimize the model again with this release");
  }

  // Each list is read after those that it refers to.
  Plan plan;
  const std::vector<Json> rules = json["sizes"].items();
  const auto size = [&](const Json& item) { return below(item, rules.size()); };
  const auto port = [&](const Json& item) { return read_port(item, rules.size()); };
  plan.inputs = list_of(json["inputs"], port);
  plan.outputs = list_of(json["outputs"], port);
  for (const Json& rule : rules) plan.sizes.push_back(read_size_rule(rule, plan));
  plan.checks = list_of(json["checks"], [&](const Json& item) {
    return Check{size(item["size"]), item["message"].string()};
  });
  plan.constants = list_of(json["constants"], read_span);
  plan.scratch = list_of(json["scratch"], size);
  plan.zeroed.resize(plan.scratch.size());
  if (const std::optional<Json> zeroed = json.find("zeroed")) {
    for (const Json& piece : zeroed->items()) plan.zeroed[below(piece, plan.scratch.size())] = true;
  }
  if (const std::optional<Json> grows = json.find("grows")) plan.grows = grows->boolean();
  plan.faults = list_of(json["faults"], [](const Json& item) { return item.string(); });
  plan.buffers =
      list_of(json["buffers"], [&](const Json& item) { return read_buffer(item, plan); });
  plan.targets = list_of(json["targets"], read_target);

  size_t kernels = kMaxInteger;
  for (const Target& target : plan.targets) kernels = std::min(kernels, target.binaries.size());
  for (const Json& step : json["steps"].items()) {
    for (const Json& launch : step["launches"].items()) {
      plan.launches.push_back(read_launch(launch, plan, kernels));
    }
  }
  return plan;
}

std::vector<const Plan::Target*> Plan::targets_for(int capability) const {
  std::vector<const Target*> usable;
  for (const Target& target : targets) {
    if (fitness(target.arch, capability) > 0) usable.push_back(&target);
  }
  std::stable_sort(usable.begin(), usable.end(), [&](const Target* a, const Target* b) {
    return fitness(a->arch, capability) > fitness(b->arch, capability);
  });
  return usable;
}

std::string_view Plan::Span::within(std::string_view initializer) const {
  if (offset > initializer.size() || length > initializer.size() - offset) {
    refuse_plan("a span passes the end of input " + std::to_string(position));
  }
  return initializer.substr(offset, length);
}

}  // namespace onnxopt
