// ONNX Runtime's C conventions in C++ terms: statuses as exceptions, lists as vectors.
#pragma once

#include <exception>
#include <memory>
#include <utility>
#include <vector>

#include "error.h"
#include "ort_abi.h"
#include "plan.h"

namespace onnxopt {

inline constexpr const char* kProviderName = "OnnxOptExecutionProvider";
inline constexpr uint32_t kNvidiaVendorId = 0x10DE;

template <class Object, auto& release>
struct Releaser {
  void operator()(Object* object) const { release(object); }
};

// An object of ONNX Runtime's that we must release.
template <class Object, auto& release>
using Owned = std::unique_ptr<Object, Releaser<Object, release>>;

using KeyValuePairs = Owned<ort::OrtKeyValuePairs, ort::ReleaseKeyValuePairs>;

inline void check(ort::Status status) {
  if (status == nullptr) return;
  Owned<ort::OrtStatus, ort::ReleaseStatus> owner(status);
  fail(ort::GetErrorMessage(status));
}

// Calls a function whose last parameter receives its result.
template <class Result, class Function, class... Arguments>
Result get(const Function& function, Arguments... arguments) {
  Result result{};
  check(function(arguments..., &result));
  return result;
}

// Calls a pair of functions such as Graph_GetNumNodes and Graph_GetNodes.
template <class Item, class Count, class Fill, class Owner>
std::vector<const Item*> get_list(const Count& count, const Fill& fill, const Owner* owner) {
  std::vector<const Item*> items(get<size_t>(count, owner));
  check(fill(owner, items.data(), items.size()));
  return items;
}

// Runs `body` on behalf of ONNX Runtime. The status is never ORT_EP_FAIL, to which the Python
// package responds by moving the session to the CPU.
template <class Body>
ort::Status guarded(const Body& body) noexcept {
  const auto status = [](ort::OrtErrorCode code, const std::exception& error) {
    return ort::CreateStatus(code, (std::string("onnxopt: ") + error.what()).c_str());
  };
  try {
    body();
    return nullptr;
  } catch (const Error& error) {
    const bool input = error.cause == Error::Cause::kInput;
    return status(input ? ort::ORT_INVALID_ARGUMENT : ort::ORT_FAIL, error);
  } catch (const std::exception& error) {
    return status(ort::ORT_FAIL, error);
  }
}

// An allocator can only report failure as a null pointer, which ONNX Runtime puts in a tensor and
// hands back to us. This keeps the reason until then.
inline thread_local std::exception_ptr allocation_error;

// A view of a tensor, valid as long as the value is.
struct Tensor {
  explicit Tensor(const ort::OrtValue* value)
      : data(get<const void*>(ort::GetTensorData, value)),
        bytes(get<size_t>(ort::GetTensorSizeInBytes, value)) {
    check(ort::GetTensorElementTypeAndShapeDataReference(value, &dtype, &shape.dims, &shape.rank));
    if (data == nullptr && bytes > 0) {
      if (allocation_error) std::rethrow_exception(std::exchange(allocation_error, nullptr));
      refuse("a tensor of " + std::to_string(bytes) + " bytes has a null pointer");
    }
  }

  const void* data;
  size_t bytes;
  ort::ONNXTensorElementDataType dtype{};
  ShapeView shape;
};

}  // namespace onnxopt
