// What the regions and the copy nodes of one InferenceSession share.
#pragma once

#include <memory>

#include "allocator.h"
#include "gpu.h"
#include "options.h"
#include "streams.h"
#include "workspace.h"

namespace onnxopt {

struct Session {
  Session(Gpu& gpu, const Options& options, const std::weak_ptr<BlockCache>& cache)
      : gpu(gpu),
        dependent_launch(options.dependent_launch),
        cache(cache),
        streams(gpu, options.stream, cache),
        workspaces(gpu) {}

  // Gives back all device memory that no run is using.
  void trim() {
    workspaces.trim();
    if (const std::shared_ptr<BlockCache> blocks = cache.lock()) blocks->trim();
  }

  Gpu& gpu;
  const bool dependent_launch;
  const std::weak_ptr<BlockCache> cache;
  const Streams streams;
  WorkspacePool workspaces;
};

}  // namespace onnxopt
