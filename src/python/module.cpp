#include "python/bindings.h"

PYBIND11_MODULE(_C, module) {
  strop::bind_graph(module);
  strop::bind_change_watcher(module);
  strop::bind_capturing(module);
  strop::bind_engine(module);
  strop::bind_features(module);
  strop::bind_fingerprints(module);
  strop::bind_forks(module);
  strop::bind_tune(module);
  strop::bind_store(module);
  strop::bind_state(module);
  strop::bind_package(module);
  strop::bind_distributed(module);
  strop::bind_slices(module);
}
