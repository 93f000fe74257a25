#pragma once

#include <map>

#include "engine/own_pool.h"
#include "engine/plain_package.h"

namespace strop::engine {

/// The weights of a file, which stay where it is mapped, and the threads that work on them.
class MappedFile {
 public:
  MappedFile(const store::Reader& file, const Options& options);

  /// One of the same file's packages. This must outlive it.
  std::unique_ptr<const PlainPackage> load(const store::Reader& file, const std::string& key);
  ThreadPool& pool() const { return *pool_; }

 private:
  std::shared_ptr<OwnPool> pool_;
  std::shared_ptr<std::byte> mapped_;
  std::map<int64_t, Memory> aligned_;  // By where it begins in the file.
};

}  // namespace strop::engine
