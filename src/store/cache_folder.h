#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "store/file.h"

namespace strop::store {

/// Entries that outlive the process, and that any number of processes share. Nothing here throws:
/// what cannot be read whole is missing, and what cannot be written is dropped.
///
/// Entries hold code, so only those are read that nobody but this user, or root, can have written.
class CacheFolder {
 public:
  static constexpr int64_t kMostBytes = int64_t{256} << 20;

  /// In `STROP_CACHE_DIR`, or else in the user's cache folder. Empty if that is turned off.
  static std::optional<CacheFolder> of_user();
  explicit CacheFolder(const Path& root, int64_t most_bytes = kMostBytes);

  /// Of the entries that were written under this key, the latest used first.
  std::vector<std::string> names(std::string_view key) const;
  std::optional<std::string> read(const std::string& name) const;
  /// Makes it the last to be evicted.
  void note_use(const std::string& name) const;
  /// Replaces the entry of this key and variant, and evicts the least recently used ones beyond the
  /// folder's size. Returns whether it was written.
  bool write(const std::string& key, const std::string& variant, std::string_view contents) const;

 private:
  struct Entry {
    std::filesystem::file_time_type used;
    std::string name;
    int64_t bytes;
  };

  std::vector<Entry> entries() const;

  Path folder_;
  int64_t most_bytes_;
};

}  // namespace strop::store
