#include "streams.h"

#include "ort_glue.h"

namespace onnxopt {

using namespace cuda;

Streams::Streams(Gpu& gpu, CUstream caller, std::weak_ptr<BlockCache> cache)
    : gpu_(gpu), caller_(caller), cache_(std::move(cache)) {
  if (caller == nullptr) return;
  CUcontext context = nullptr;
  driver().StreamGetCtx(caller, &context);
  if (context != gpu.context()) {
    refuse("option 'user_compute_stream' is not a stream of " + gpu.describe());
  }
}

CUstream Streams::choose(const ort::OrtKernelContext* context) const {
  CUstream stream =
      static_cast<CUstream>(get<void*>(ort::KernelContext_GetGPUComputeStream, context));
  // The other provider's kernels would free our blocks while they still run.
  if (stream != nullptr && !cache_.expired()) {
    refuse(std::string("list CUDAExecutionProvider before ") + kProviderName +
           ", and give both the same device_id");
  }
  if (stream != nullptr && caller_ != nullptr && stream != caller_) {
    refuse(std::string("give CUDAExecutionProvider the same user_compute_stream as ") +
           kProviderName);
  }
  if (stream == nullptr) stream = caller_;
  if (stream == nullptr) return nullptr;

  CUstreamCaptureStatus capture{};
  driver().StreamIsCapturing(stream, &capture);
  if (capture != CU_STREAM_CAPTURE_STATUS_NONE) {
    refuse("a run cannot be captured in a CUDA graph; each region already replays as one");
  }
  return stream;
}

void Streams::wait_for_caller() const {
  if (caller_ == nullptr) return;
  const GpuScope scope(gpu_);
  CUstreamCaptureStatus capture{};
  driver().StreamIsCapturing(caller_, &capture);
  // Waiting would end the caller's capture, and `choose` has refused the run anyway.
  if (capture == CU_STREAM_CAPTURE_STATUS_NONE) driver().StreamSynchronize(caller_);
}

}  // namespace onnxopt
