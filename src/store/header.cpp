#include "store/header.h"

#include <libdeflate.h>

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstring>
#include <nlohmann/json.hpp>
#include <unordered_set>
#include <utility>

#include "base/error.h"
#include "base/memory.h"
#include "store/omissions.h"

namespace strop::store {
namespace {

static_assert(std::endian::native == std::endian::little, "files are mapped as they are");

using Json = nlohmann::json;

constexpr auto kTypes = std::to_array<ElementType>({
    {"F32", "float32", 32},
    {"F64", "float64", 64},
    {"F16", "float16", 16},
    {"BF16", "bfloat16", 16},
    {"I64", "int64", 64},
    {"I32", "int32", 32},
    {"I16", "int16", 16},
    {"I8", "int8", 8},
    {"U64", "uint64", 64},
    {"U32", "uint32", 32},
    {"U16", "uint16", 16},
    {"U8", "uint8", 8},
    {"BOOL", "bool", 8},
    {"C64", "complex64", 64},
    {"F8_E4M3", "float8_e4m3fn", 8},
    {"F8_E4M3FNUZ", "float8_e4m3fnuz", 8},
    {"F8_E5M2", "float8_e5m2", 8},
    {"F8_E5M2FNUZ", "float8_e5m2fnuz", 8},
    {"F8_E8M0", "float8_e8m0fnu", 8},
    {"F4", "float4_e2m1fn_x2", 4},
    {"F6_E2M3", "", 6},
    {"F6_E3M2", "", 6},
});

constexpr const char* kVersion = "strop.version";
constexpr const char* kChecksums = "strop.crc32";
constexpr const char* kOwnChecksum = "strop.header_crc32";
constexpr const char* kTies = "strop.ties";

std::string hex(uint32_t word) {
  std::string digits(8, '0');
  for (size_t i = 8; i-- > 0; word >>= 4U) digits[i] = "0123456789abcdef"[word & 15U];
  return digits;
}

std::string quoted(const std::string& text) {
  try {
    return Json(text).dump();
  } catch (const Json::exception&) {
    fail("a name is not valid UTF-8");
  }
}

/// The header's own checksum, taken with its eight digits as zeros; and where those are.
std::pair<std::string, size_t> own_checksum(std::string text) {
  const std::string lead = str('"', kOwnChecksum, "\":\"");
  const size_t found = text.find(lead);
  if (found == std::string::npos || text.size() - found < lead.size() + 8) return {"", 0};
  text.replace(found + lead.size(), 8, 8, '0');
  return {hex(checksum(std::as_bytes(std::span(text)))), found + lead.size()};
}

int64_t bytes_of(const Entry& entry) {
  const int64_t bits = product(std::array{product(entry.sizes), entry.type->bits});
  require(bits % 8 == 0, "'", entry.name, "' ends in the middle of a byte");
  return bits / 8;
}

/// Builds no tree, so its memory is bounded by the size of what it keeps.
class Events final : public Json::json_sax_t {
 public:
  explicit Events(Header& header) : header_(header) {}

  bool start_object(size_t /*count*/) override {
    if (depth_ == 1 && !in_metadata_) {
      header_.entries.push_back({.name = name_});
      offsets_.clear();
      has_sizes_ = false;
      fields_.clear();
    }
    return enter(depth_ < 2);
  }
  bool end_object() override {
    if (--depth_ == 1 && !in_metadata_) finish(header_.entries.back());
    return true;
  }
  bool start_array(size_t /*count*/) override {
    has_sizes_ = has_sizes_ || (depth_ == 2 && field_ == "shape");
    return enter(depth_ == 2 && !in_metadata_ && (field_ == "shape" || field_ == "data_offsets"));
  }
  bool end_array() override { return --depth_ > 0; }
  bool key(string_t& key) override {
    if (depth_ > 2) return true;  // Inside a field that is ignored.
    (depth_ == 1 ? name_ : field_) = key;
    in_metadata_ = name_ == "__metadata__";
    if (depth_ == 1 && in_metadata_) {
      require(!std::exchange(has_metadata_, true), "its header has '__metadata__' twice");
    } else if (depth_ == 2 && !in_metadata_ && !is_unknown_field()) {
      require(fields_.insert(key).second, "its header's entry for '", name_, "' has '", key,
              "' twice");
    }
    return true;
  }
  bool string(string_t& text) override {
    if (depth_ == 2 && in_metadata_) {
      header_.metadata[field_] = std::move(text);
    } else if (depth_ == 2 && field_ == "dtype") {
      header_.entries.back().type = &ElementType::with_code(text);
    } else {
      return other();
    }
    return true;
  }
  bool number_unsigned(number_unsigned_t number) override {
    if (depth_ != 3 || is_unknown_field()) return other();
    Dims& list = field_ == "shape" ? header_.entries.back().sizes : offsets_;
    require(number <= INT64_MAX && list.size() < kMaxStoredRank, "the ", field_, " of '", name_,
            "' is too large");
    list.push_back(static_cast<int64_t>(number));
    return true;
  }
  bool null() override { return (depth_ == 1 && in_metadata_) || other(); }
  bool boolean(bool /*value*/) override { return other(); }
  bool number_integer(number_integer_t /*value*/) override { return other(); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return other(); }
  bool binary(binary_t& /*value*/) override { return other(); }
  bool parse_error(size_t position, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    fail("its header is not valid JSON, at byte ", position);
  }

 private:
  bool is_unknown_field() const {
    return depth_ >= 2 && !in_metadata_ && field_ != "dtype" && field_ != "shape" &&
           field_ != "data_offsets";
  }
  bool other() const {
    require(is_unknown_field(), "its header's entry for '", name_, "' is malformed");
    return true;
  }
  bool enter(bool is_expected) {
    if (!is_expected) other();
    require(depth_ < kDeepest, "its header is nested too deeply");
    ++depth_;
    return true;
  }

  void finish(Entry& entry) const {
    require(entry.type != nullptr && has_sizes_ && offsets_.size() == 2, "its header's entry for '",
            entry.name, "' is incomplete");
    entry.begin = offsets_[0];
    entry.bytes = bytes_of(entry);
    require(offsets_[1] - offsets_[0] == entry.bytes, "'", entry.name, "' is ", entry.type->code,
            entry.sizes, " but has ", offsets_[1] - offsets_[0], " bytes");
  }

  static constexpr int kDeepest = 128;

  Header& header_;
  int depth_ = 0;
  bool in_metadata_ = false;
  bool has_metadata_ = false;
  bool has_sizes_ = false;
  std::string name_;
  std::string field_;
  std::unordered_set<std::string> fields_;  // The known ones of this entry.
  Dims offsets_;
};

std::optional<std::string> take(Header& header, const char* key) {
  auto node = header.metadata.extract(key);
  return node ? std::optional(std::move(node.mapped())) : std::nullopt;
}

size_t number_blocks(std::vector<Entry>& entries) {
  size_t count = 0;
  for (Entry& entry : entries) entry.first_block = std::exchange(count, count + entry.blocks());
  return count;
}

void check_coverage(const Header& header, int64_t data_bytes) {
  std::vector<std::pair<int64_t, int64_t>> ranges;
  ranges.reserve(header.entries.size());
  for (const Entry& entry : header.entries) ranges.emplace_back(entry.begin, entry.bytes);
  std::ranges::sort(ranges);
  int64_t end = 0;
  for (const auto& [begin, bytes] : ranges) {
    require(begin == end, "its tensors overlap or leave a gap, at byte ", begin, " of the data");
    end += bytes;
  }
  require(end <= data_bytes, "it is truncated: it has ", data_bytes, " of ", end, " bytes of data");
  require(end == data_bytes, "it has ", data_bytes - end, " bytes after its last tensor");
}

void read_ties(Header& header, const std::string& text) {
  const auto is_flat = [](int depth, Json::parse_event_t /*event*/, const Json& /*parsed*/) {
    require(depth <= 1, "its ties are malformed");
    return true;
  };
  const Json ties = Json::parse(text, is_flat, /*allow_exceptions=*/false);
  require(ties.is_object() && std::ranges::all_of(ties, &Json::is_string),
          "its ties are malformed");
  header.ties = ties.get<std::map<std::string, std::string>>();
}

void check_names(const Header& header) {
  std::unordered_set<std::string_view> names;
  for (const Entry& entry : header.entries)
    require(names.insert(entry.name).second, "the name '", entry.name, "' is used twice");
  for (const auto& [alias, owner] : header.ties)
    require(!names.contains(alias) && names.contains(owner), "'", alias, "' cannot be tied to '",
            owner, "'");
}

}  // namespace

const ElementType& ElementType::with_code(std::string_view code) {
  const auto* found = std::ranges::find(kTypes, code, &ElementType::code);
  require(found != kTypes.end(), "there is no dtype ", code);
  return *found;
}

const ElementType& ElementType::with_name(std::string_view name) {
  const auto* found = std::ranges::find(kTypes, name, &ElementType::name);
  require(found != kTypes.end() && !name.empty(), "safetensors has no dtype for ", name);
  return *found;
}

uint32_t checksum(std::span<const std::byte> bytes) {
  return libdeflate_crc32(0, bytes.data(), bytes.size());
}

// Each byte that follows multiplies by x^8, modulo CRC-32's polynomial. The highest bit is x^0.
uint32_t checksum_share(uint32_t sum, int64_t bytes_after) {
  const auto times = [](uint32_t a, uint32_t b) {
    uint32_t result = 0;
    for (; a != 0; a <<= 1U) {
      if ((a >> 31U) != 0) result ^= b;
      b = (b >> 1U) ^ ((b & 1U) != 0 ? 0xedb88320U : 0);
    }
    return result;
  };
  for (uint32_t power = 1U << 23U; bytes_after > 0; bytes_after /= 2, power = times(power, power)) {
    if (bytes_after % 2 != 0) sum = times(sum, power);
  }
  return sum;
}

Header Header::parse(std::string_view text, int64_t data_bytes) {
  Header header;
  Events events(header);
  // The parser would stop at a NUL.
  require(text.find('\0') == std::string_view::npos, "its header is not valid JSON, at byte ",
          text.find('\0'));
  require(text.starts_with('{') && Json::sax_parse(text, &events),
          "its header is not a JSON object");
  const auto version = take(header, kVersion);
  const auto own = take(header, kOwnChecksum);
  const auto sums = take(header, kChecksums);
  // One flipped bit cannot hide all three.
  if (version || own || sums) {
    const bool is_whole = own == own_checksum(std::string(text)).first;
    require(!version || version == std::to_string(kFormatVersion) ||
                version == std::to_string(kVersionWithOmissions),
            is_whole ? "it" : "it is damaged, or it", " has format version ", version.value_or(""),
            ", and this release of Strop reads up to ", kVersionWithOmissions);
    require(is_whole && version && sums,
            "its header does not match its checksum: it is damaged, or another program has "
            "rewritten it");
    require(version == std::to_string(format_version(header)),
            "its format version does not agree with '", kOmittedKey, "'");
  }
  check_coverage(header, data_bytes);
  if (const auto ties = sums ? take(header, kTies) : std::nullopt) read_ties(header, *ties);
  check_names(header);
  if (!sums) return header;

  require(sums->size() == 8 * number_blocks(header.entries),
          "it has the wrong number of checksums");
  for (const char* at = sums->data(); uint32_t& sum : header.checksums.emplace(sums->size() / 8)) {
    require(std::from_chars(at, at + 8, sum, 16).ptr == at + 8, "a checksum is malformed");
    at += 8;
  }
  return header;
}

int64_t Header::lay_out() {
  check_names(*this);
  std::vector<Entry*> order;
  for (Entry& entry : entries) {
    require(entry.name != "__metadata__" && entry.sizes.size() <= kMaxStoredRank, "'", entry.name,
            "' cannot be stored");
    entry.bytes = bytes_of(entry);
    order.push_back(&entry);
  }
  // The format allows no padding, so tensors of whole cache lines go first, and then by element.
  std::ranges::stable_sort(order, std::greater(), [](const Entry* entry) {
    return entry->bytes % kAlignment == 0 ? 8 * kAlignment : entry->type->bits;
  });
  int64_t end = 0;
  for (Entry* entry : order) entry->begin = std::exchange(end, end + entry->bytes);
  checksums.emplace(number_blocks(entries));
  return end;
}

std::string Header::encode() const {
  std::map<std::string, std::string> all = metadata;
  all.try_emplace("format", "pt");  // Hugging Face's loaders ask for it.
  all[kVersion] = std::to_string(format_version(*this));
  std::string& sums = all[kChecksums];
  for (const uint32_t sum : checksums.value_or(std::vector<uint32_t>())) sums += hex(sum);
  if (!ties.empty()) all[kTies] = Json(ties).dump();

  std::string text = str(R"({"__metadata__":{")", kOwnChecksum, R"(":"00000000")");
  for (const auto& [key, value] : all)
    text.append(",").append(quoted(key)).append(":").append(quoted(value));
  text += "}";
  for (const Entry& entry : entries) {
    text.append(",").append(quoted(entry.name)).append(R"(:{"dtype":")").append(entry.type->code);
    text.append(R"(","shape":)").append(Json(entry.sizes).dump());
    text.append(R"(,"data_offsets":)")
        .append(Json{entry.begin, entry.begin + entry.bytes}.dump())
        .append("}");
  }
  text += "}";
  text.resize(round_up(std::ssize(text) + 8, kAlignment) - 8, ' ');
  require(std::ssize(text) <= kMaxHeaderBytes, "the names and values take ", text.size(),
          " bytes, and a safetensors header holds ", kMaxHeaderBytes);
  const auto [sum, at] = own_checksum(text);
  text.replace(at, 8, sum);
  const auto length = std::bit_cast<std::array<char, 8>>(static_cast<uint64_t>(text.size()));
  return std::string(length.begin(), length.end()) + text;
}

}  // namespace strop::store
