// The one exception that the provider throws. No exception leaves the library: see ort_glue.h.
#pragma once

#include <stdexcept>
#include <string>

namespace onnxopt {

struct Error : std::runtime_error {
  enum class Cause { kInput, kMachine, kOutOfMemory };

  Error(Cause cause, const std::string& message) : std::runtime_error(message), cause(cause) {}

  Cause cause;
};

// The model, a tensor or an option is wrong.
[[noreturn]] inline void refuse(const std::string& message) {
  throw Error(Error::Cause::kInput, message);
}

// This machine cannot do what was asked.
[[noreturn]] inline void fail(const std::string& message) {
  throw Error(Error::Cause::kMachine, message);
}

[[noreturn]] inline void refuse_plan(const std::string& fault) {
  refuse("the plan is damaged (" + fault + "); optimize the original model again");
}

}  // namespace onnxopt
