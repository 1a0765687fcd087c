#include "graph_cache.h"

#include <algorithm>

namespace onnxopt {

Launcher& GraphCache::launcher_for(const std::vector<ShapeView>& shapes) {
  credit_ = std::min(credit_ + 1, kMaxCredit);
  for (auto graph = graphs_.begin(); graph != graphs_.end(); ++graph) {
    if (!graph->schedule.is_for(shapes)) continue;
    graphs_.splice(graphs_.begin(), graphs_, graph);
    return *graph;
  }
  Schedule schedule(plan_, shapes);
  if (schedule.launches.empty() || plan_.grows || !deserves_graph(shapes)) {
    return direct_.emplace(std::move(schedule), program_, /*uses_graph=*/false, dependent_launch_);
  }
  // The driver lets a graph that is still running finish before it destroys it.
  if (graphs_.size() == kMaxGraphs) graphs_.pop_back();
  return graphs_.emplace_front(std::move(schedule), program_, /*uses_graph=*/true,
                               dependent_launch_);
}

bool GraphCache::deserves_graph(const std::vector<ShapeView>& shapes) {
  Shape dims;
  for (const ShapeView& shape : shapes) dims.insert(dims.end(), shape.begin(), shape.end());
  const bool repeats = std::count(recent_misses_.begin(), recent_misses_.end(), dims) > 0;
  if (recent_misses_.size() == kRecentMisses) recent_misses_.pop_front();
  recent_misses_.push_back(std::move(dims));

  const int price = graphs_.size() < kMaxGraphs ? kPriceOfGraph : kPriceWithEviction;
  // Many sessions only ever see one shape, so the first need not repeat.
  if (!(repeats || graphs_.empty()) || credit_ < price) return false;
  credit_ -= price;
  return true;
}

}  // namespace onnxopt
