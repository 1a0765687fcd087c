// The library's entry points, and the factory through which ONNX Runtime finds the GPUs.
#include <vector>

#include "provider.h"

namespace onnxopt {
namespace {

KeyValuePairs key_value_pairs(std::initializer_list<std::pair<const char*, std::string>> entries) {
  ort::OrtKeyValuePairs* created = nullptr;
  ort::CreateKeyValuePairs(&created);
  KeyValuePairs pairs(created);
  for (const auto& [key, value] : entries) ort::AddKeyValuePair(created, key, value.c_str());
  return pairs;
}

class Factory : public ort::OrtEpFactory {
 public:
  Factory();

 private:
  size_t publish_devices(ort::OrtEpDevice** devices, size_t room);
  ort::OrtEpDevice* publish(int ordinal, const KeyValuePairs& metadata);
  ort::OrtEpDevice* publish(const Gpu& gpu);

  bool has_gpus_ = false;
  std::vector<Owned<ort::OrtHardwareDevice, ort::ReleaseHardwareDevice>> hardware_;
  std::vector<Owned<ort::OrtMemoryInfo, ort::ReleaseMemoryInfo>> memories_;
};

Factory::Factory() : OrtEpFactory{} {
  using namespace ort;
  ort_version_supported = kApiVersion;
  GetName = [](const OrtEpFactory*) { return kProviderName; };
  GetVendor = [](const OrtEpFactory*) { return "onnxopt"; };
  GetVendorId = [](const OrtEpFactory*) { return kNvidiaVendorId; };
  GetVersion = [](const OrtEpFactory*) { return ONNXOPT_VERSION; };
  IsStreamAware = [](const OrtEpFactory*) { return false; };  // see streams.h

  // The devices that ONNX Runtime discovers are ignored: it misses GPUs in some containers, and
  // does not number them as CUDA does.
  GetSupportedDevices = [](OrtEpFactory* self, const OrtHardwareDevice* const*, size_t,
                           OrtEpDevice** devices, size_t room, size_t* count) {
    return guarded([&] { *count = static_cast<Factory*>(self)->publish_devices(devices, room); });
  };

  CreateEp = [](OrtEpFactory*, const OrtHardwareDevice* const*,
                const OrtKeyValuePairs* const* metadata, size_t, const OrtSessionOptions* options,
                const OrtLogger* logger, OrtEp** provider) {
    return guarded([&] {
      *provider = new Provider(std::stoi(GetKeyValue(metadata[0], "device_id")), options, logger);
    });
  };
  ReleaseEp = [](OrtEpFactory*, OrtEp* provider) { delete static_cast<Provider*>(provider); };

  // This allocator is shared with anybody, on any stream, so it must not keep blocks.
  CreateAllocator = [](OrtEpFactory*, const OrtMemoryInfo* info, const OrtKeyValuePairs*,
                       OrtAllocator** allocator) {
    return guarded([&] {
      Gpu& gpu = *Gpu::all().at(get<int>(MemoryInfoGetId, info));
      *allocator = new Allocator(std::make_shared<BlockCache>(gpu, /*keeps=*/false), info);
    });
  };
  ReleaseAllocator = [](OrtEpFactory*, OrtAllocator* allocator) {
    delete static_cast<Allocator*>(allocator);
  };

  CreateDataTransfer = [](OrtEpFactory* self, OrtDataTransferImpl** transfer) -> Status {
    *transfer = static_cast<Factory*>(self)->has_gpus_ ? data_transfer() : nullptr;
    return nullptr;
  };
}

size_t Factory::publish_devices(ort::OrtEpDevice** devices, size_t room) {
  try {
    Gpu::all();
  } catch (const Error& error) {
    // With no device at all, a session that asks for us would quietly run on the CPU. This one
    // lets it get as far as Compile, which raises the same error.
    devices[0] = publish(0, key_value_pairs({{"device_id", "0"}, {"unavailable", error.what()}}));
    return 1;
  }
  has_gpus_ = true;
  const size_t count = std::min(room, Gpu::all().size());
  for (size_t i = 0; i < count; ++i) devices[i] = publish(*Gpu::all()[i]);
  return count;
}

ort::OrtEpDevice* Factory::publish(int ordinal, const KeyValuePairs& metadata) {
  hardware_.emplace_back(get<ort::OrtHardwareDevice*>(ort::CreateHardwareDevice,
                                                      ort::OrtHardwareDeviceType_GPU,
                                                      kNvidiaVendorId, ordinal, "NVIDIA", nullptr));
  // ONNX Runtime's Python package picks the device whose option matches the caller's.
  const KeyValuePairs options = key_value_pairs({{"device_id", std::to_string(ordinal)}});
  return get<ort::OrtEpDevice*>(ort::CreateEpDevice, this, hardware_.back().get(), metadata.get(),
                                options.get());
}

ort::OrtEpDevice* Factory::publish(const Gpu& gpu) {
  ort::OrtEpDevice* device =
      publish(gpu.ordinal, key_value_pairs({{"device_id", std::to_string(gpu.ordinal)},
                                            {"name", gpu.name},
                                            {"arch", "sm_" + std::to_string(gpu.capability)}}));
  // Type, vendor, number and alignment are CUDAExecutionProvider's, so that ONNX Runtime passes
  // tensors between the two, and takes "cuda" pointers, without a copy.
  memories_.emplace_back(get<ort::OrtMemoryInfo*>(
      ort::CreateMemoryInfo_V2, "Cuda", ort::OrtMemoryInfoDeviceType_GPU, kNvidiaVendorId,
      gpu.ordinal, ort::OrtDeviceMemoryType_DEFAULT, /*alignment=*/0, ort::OrtDeviceAllocator));
  check(ort::EpDevice_AddAllocatorInfo(device, memories_.back().get()));
  return device;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] ort::Status CreateEpFactories(
    const char* /*registered_name*/, const ort::OrtApiBase* base, const ort::OrtLogger*,
    ort::OrtEpFactory** factories, size_t /*room*/, size_t* count) {
  const ort::OrtApi* api = base->GetApi(ort::kApiVersion);
  ort::table<ort::OrtApi> = api ? api : base->GetApi(1);  // any version can make a status
  return guarded([&] {
    if (api == nullptr) {
      fail(std::string("ONNX Runtime ") + base->GetVersionString() +
           " is too old; upgrade to 1.30 or later");
    }
    ort::table<ort::OrtEpApi> = ort::GetEpApi();
    factories[0] = new Factory;
    *count = 1;
  });
}

extern "C" [[gnu::visibility("default")]] ort::Status ReleaseEpFactory(ort::OrtEpFactory* factory) {
  delete static_cast<Factory*>(factory);
  return nullptr;
}

}  // namespace onnxopt
