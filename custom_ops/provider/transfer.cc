#include "transfer.h"

namespace onnxopt {

using namespace cuda;

namespace {

// Returns the GPU that holds `memory`, or null if none of ours does.
Gpu* gpu_of(const ort::OrtMemoryDevice* memory) {
  if (ort::MemoryDevice_GetDeviceType(memory) != ort::OrtMemoryInfoDeviceType_GPU ||
      ort::MemoryDevice_GetVendorId(memory) != kNvidiaVendorId) {
    return nullptr;
  }
  const uint32_t ordinal = ort::MemoryDevice_GetDeviceId(memory);
  return ordinal < Gpu::all().size() ? Gpu::all()[ordinal] : nullptr;
}

bool can_copy(const ort::OrtMemoryDevice* source, const ort::OrtMemoryDevice* target) {
  const auto on_host = [](const ort::OrtMemoryDevice* memory) {
    return ort::MemoryDevice_GetDeviceType(memory) == ort::OrtMemoryInfoDeviceType_CPU;
  };
  return gpu_of(source) ? gpu_of(target) || on_host(target) : gpu_of(target) && on_host(source);
}

void copy_tensor(const Tensor& source, const Tensor& target, CUstream stream) {
  if (source.bytes != target.bytes) refuse("cannot copy between tensors of different sizes");
  copy_and_wait(address_of(target.data), address_of(source.data), source.bytes, stream);
}

void copy_value(const ort::OrtValue* source, ort::OrtValue* target, ort::OrtSyncStream* given) {
  Gpu* const source_gpu = gpu_of(ort::Value_GetMemoryDevice(source));
  Gpu* const target_gpu = gpu_of(ort::Value_GetMemoryDevice(target));
  const GpuScope scope(source_gpu ? *source_gpu : *target_gpu);
  CUstream stream = given ? static_cast<CUstream>(ort::SyncStream_GetHandle(given)) : nullptr;
  if (stream == nullptr) {
    // The copy belongs to no session that we know, and any may still be using either tensor.
    stream = kPerThreadStream;
    if (source_gpu) source_gpu->order_after_fences(stream);
    if (target_gpu) target_gpu->order_after_fences(stream);
  }
  copy_tensor(Tensor(source), Tensor(target), stream);
}

struct CopyKernel : ort::OrtKernelImpl {
  explicit CopyKernel(const std::unique_ptr<Session>& session) : OrtKernelImpl{}, session(session) {
    ort_version_supported = ort::kApiVersion;
    Compute = [](OrtKernelImpl* self, ort::OrtKernelContext* context) {
      return guarded([&] { static_cast<CopyKernel*>(self)->run(context); });
    };
    Release = [](OrtKernelImpl* self) { delete static_cast<CopyKernel*>(self); };
  }

  void run(ort::OrtKernelContext* context) const {
    if (session == nullptr) refuse("a copy node was given to the provider, but no region");
    const GpuScope scope(session->gpu);
    const CUstream stream = session->streams.choose(context);
    const Tensor source(get<const ort::OrtValue*>(ort::KernelContext_GetInput, context, 0));
    const Tensor target(get<ort::OrtValue*>(ort::KernelContext_GetOutput, context, 0,
                                            source.shape.dims, source.shape.rank));
    copy_tensor(source, target, stream ? stream : kPerThreadStream);
  }

  const std::unique_ptr<Session>& session;
};

ort::Status make_copy_kernel(void* session, const ort::OrtKernelInfo*,
                             ort::OrtKernelImpl** kernel) {
  return guarded(
      [&] { *kernel = new CopyKernel(*static_cast<std::unique_ptr<Session>*>(session)); });
}

}  // namespace

ort::OrtDataTransferImpl* data_transfer() {
  using Transfer = ort::OrtDataTransferImpl;
  static Transfer transfer{
      ort::kApiVersion, [](Transfer*) {},
      [](const Transfer*, const ort::OrtMemoryDevice* source, const ort::OrtMemoryDevice* target) {
        return can_copy(source, target);
      },
      [](Transfer*, const ort::OrtValue** sources, ort::OrtValue** targets,
         ort::OrtSyncStream** streams, size_t count) {
        return guarded([&] {
          for (size_t i = 0; i < count; ++i) {
            copy_value(sources[i], targets[i], streams ? streams[i] : nullptr);
          }
        });
      }};
  return &transfer;
}

KernelRegistry copy_kernels(std::unique_ptr<Session>& session) {
  KernelRegistry registry(get<ort::OrtKernelRegistry*>(ort::CreateKernelRegistry));
  for (const bool from_host : {true, false}) {
    const Owned<ort::OrtKernelDefBuilder, ort::ReleaseKernelDefBuilder> owner(
        get<ort::OrtKernelDefBuilder*>(ort::CreateKernelDefBuilder));
    ort::OrtKernelDefBuilder* builder = owner.get();
    check(ort::KernelDefBuilder_SetOperatorType(builder,
                                                from_host ? "MemcpyFromHost" : "MemcpyToHost"));
    check(ort::KernelDefBuilder_SetDomain(builder, ""));
    check(ort::KernelDefBuilder_SetSinceVersion(builder, 1, 1));
    check(ort::KernelDefBuilder_SetExecutionProvider(builder, kProviderName));
    check(from_host ? ort::KernelDefBuilder_SetInputMemType(builder, 0, ort::OrtMemTypeCPUInput)
                    : ort::KernelDefBuilder_SetOutputMemType(builder, 0, ort::OrtMemTypeCPUOutput));
    const Owned<ort::OrtKernelDef, ort::ReleaseKernelDef> definition(
        get<ort::OrtKernelDef*>(ort::KernelDefBuilder_Build, builder));
    check(ort::KernelRegistry_AddKernel(registry.get(), definition.get(), make_copy_kernel,
                                        &session));
  }
  return registry;
}

}  // namespace onnxopt
