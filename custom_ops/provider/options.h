// The provider's options. ONNX Runtime passes them on unchecked.
#pragma once

#include "cuda_abi.h"
#include "ort_abi.h"

namespace onnxopt {

struct Options {
  // Reads the options of a session that ONNX Runtime has put on the GPU `ordinal`.
  Options(const ort::OrtSessionOptions* session, int ordinal);

  cuda::CUstream stream = nullptr;  // the caller's, or null
  bool dependent_launch = true;
};

}  // namespace onnxopt
