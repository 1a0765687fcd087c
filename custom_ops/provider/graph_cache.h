// Decides which of a region's input shapes get a CUDA graph, and keeps those graphs.
//
// Instantiating a graph costs more than launching its kernels once, and text arrives in a new shape
// almost every time. So a shape is launched directly until it repeats, and graphs are rationed.
//
// A decoding step gets none. Its lengths repeat in the next generation, but there are far more of
// them than graphs are kept, and its cache lies at a new address each time.
#pragma once

#include <deque>
#include <list>
#include <optional>
#include <vector>

#include "launcher.h"

namespace onnxopt {

class GraphCache {
 public:
  GraphCache(const Plan& plan, const Program& program, bool dependent_launch)
      : plan_(plan), program_(program), dependent_launch_(dependent_launch) {}

  // Returns the launcher for one run. It is valid until the next call.
  Launcher& launcher_for(const std::vector<ShapeView>& shapes);

 private:
  static constexpr size_t kMaxGraphs = 64;
  static constexpr size_t kRecentMisses = 16;  // a shape repeats if it is among so many
  // Each run earns one unit of credit. So after a first burst of four, under 2% of runs build a
  // graph, and once the cache is full, too few to show in the 99th percentile.
  static constexpr int kPriceOfGraph = 64, kPriceWithEviction = 256, kMaxCredit = 256;

  bool deserves_graph(const std::vector<ShapeView>& shapes);

  const Plan& plan_;
  const Program& program_;
  const bool dependent_launch_;
  std::list<Launcher> graphs_;  // the most recently used first
  std::optional<Launcher> direct_;
  std::deque<Shape> recent_misses_;  // the dimensions of all inputs, in one list
  int credit_ = kMaxCredit;
};

}  // namespace onnxopt
