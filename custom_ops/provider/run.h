// One run of a region.
#pragma once

#include "region.h"
#include "session.h"

namespace onnxopt {

void run_region(const Region& region, Session& session, ort::OrtKernelContext* context);

}  // namespace onnxopt
