// Copies of tensors between the host and the GPUs. Each has ended when it returns: the host's
// memory may be freed straight away, and ONNX Runtime knows of no stream of ours to wait for.
#pragma once

#include <memory>

#include "ort_glue.h"
#include "session.h"

namespace onnxopt {

// For feeds, fetches and OrtValues. It has no state, so one serves everybody.
ort::OrtDataTransferImpl* data_transfer();

using KernelRegistry = Owned<ort::OrtKernelRegistry, ort::ReleaseKernelRegistry>;

// For the copy nodes that ONNX Runtime puts between regions and CPU nodes; its own fallback would
// hand a region a host pointer. `session` must be set before the first of them runs.
KernelRegistry copy_kernels(std::unique_ptr<Session>& session);

}  // namespace onnxopt
