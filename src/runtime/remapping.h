#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace strop {

/// Whether the process has this address privately mapped from a file.
bool is_mapped_from_file(const void* address);

/// A second private mapping of some bytes of a file. Like a copy, it is reached by no pointer into
/// the first; unlike one, it takes no memory until it is written to.
class Remapping {
 public:
  /// Maps again what `bytes` are privately mapped from. Null if the file has gone or holds other
  /// bytes. The result must be given to `unmap`.
  static std::byte* map(std::span<const std::byte> bytes);
  static void unmap(void* data);
  /// The one that starts here, if any.
  static std::weak_ptr<const Remapping> at(const void* data);

  struct File;
  Remapping(std::shared_ptr<File> file, std::span<std::byte> pages);
  ~Remapping();
  Remapping(const Remapping&) = delete;
  Remapping& operator=(const Remapping&) = delete;

  /// Whether anything has written to the file, which shows through every mapping of it.
  bool file_has_changed() const;

 private:
  std::shared_ptr<File> file_;
  std::span<std::byte> pages_;
};

}  // namespace strop
