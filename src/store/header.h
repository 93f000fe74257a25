#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/dtype.h"
#include "base/layout.h"

/// Safetensors files, with ties and checksums in their metadata; see docs/file-format.md.
namespace strop::store {

inline constexpr int kFormatVersion = 1;
inline constexpr int64_t kMaxHeaderBytes = 100'000'000;
inline constexpr size_t kMaxStoredRank = 64;
/// Each tensor has a checksum for every block of this size, counted from its own start.
inline constexpr int64_t kBlockBytes = 1 << 20;

struct ElementType {
  std::string_view code;  ///< As in the file.
  std::string_view name;  ///< Torch's, or empty if torch has no such type.
  int64_t bits;

  /// These throw if there is no such type.
  static const ElementType& with_code(std::string_view code);
  static const ElementType& with_name(std::string_view name);
};

struct Entry {
  std::string name;
  const ElementType* type = nullptr;
  Dims sizes;
  int64_t begin = 0;  ///< From the end of the header.
  int64_t bytes = 0;
  size_t first_block = 0;  ///< Among the header's checksums.

  int64_t blocks() const { return ceil_div(bytes, kBlockBytes); }
};

struct Header {
  std::vector<Entry> entries;                   ///< In the order of the file's keys.
  std::map<std::string, std::string> ties;      ///< From a further name to the entry's.
  std::map<std::string, std::string> metadata;  ///< All but what the other fields hold.
  /// In the order of the entries. Other programs' files have none.
  std::optional<std::vector<uint32_t>> checksums;

  /// `text` comes after the length, and `data_bytes` after it. Throws unless the entries cover
  /// those exactly and the header is undamaged.
  static Header parse(std::string_view text, int64_t data_bytes);

  /// Places the entries so that each is aligned, and makes room for their checksums. Returns the
  /// bytes of data.
  int64_t lay_out();
  /// All that comes before the data. Its length does not depend on the checksums' values.
  std::string encode() const;
};

uint32_t checksum(std::span<const std::byte> bytes);
/// What a stretch with this checksum adds to its block's, when `bytes_after` follow it. The
/// block's checksum is the exclusive or of its stretches' shares.
uint32_t checksum_share(uint32_t sum, int64_t bytes_after);

}  // namespace strop::store
