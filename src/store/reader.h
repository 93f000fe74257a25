#pragma once

#include <unordered_map>

#include "base/team.h"
#include "store/file.h"
#include "store/header.h"

namespace strop::store {

/// Told of each further stretch of bytes that is done, on the caller's thread. It may throw.
using Progress = FunctionRef<void(int64_t)>;

/// An open file whose header has been checked. Safe from many threads.
class Reader {
 public:
  /// Its errors, and those of the methods, name the file.
  explicit Reader(const Path& path);
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;

  const Path& path() const { return file_.path(); }
  const Header& header() const { return header_; }
  /// By its own name or a tied one; null if there is none.
  const Entry* find(std::string_view name) const;

  struct Transfer {
    const Entry* entry;
    std::byte* to = nullptr;
    int64_t begin = 0;  ///< With `end`, the bytes of the entry that are wanted.
    int64_t end = INT64_MAX;
  };
  /// Throws unless these entries match their checksums, if the file has any. With `mapped`, the
  /// result of `map`, it reads them from there.
  void verify(std::span<const Transfer> entries, ThreadPool& pool, Progress progress,
              const std::byte* mapped = nullptr) const;
  /// Copies entries, without checking them.
  void read(std::span<const Transfer> transfers, ThreadPool& pool, Progress progress) const;
  void read_part(const Entry& entry, int64_t offset, std::span<std::byte> to) const;
  std::vector<Transfer> everything() const;

  /// The data, in which an entry starts at its `begin`.
  std::shared_ptr<std::byte> map() const;

 private:
  File file_;
  int64_t data_start_ = 0;
  Header header_;
  std::unordered_map<std::string_view, const Entry*> by_name_;
};

}  // namespace strop::store
