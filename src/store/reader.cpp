#include "store/reader.h"

#include <algorithm>
#include <utility>

#include "base/memory.h"

namespace strop::store {
namespace {

/// Calls `body(transfer, offset, bytes, scratch)` for each block, in parallel.
template <class Body>
void for_blocks(std::span<const Reader::Transfer> transfers, ThreadPool& pool,
                int64_t scratch_bytes, Progress progress, const Body& body) {
  constexpr int64_t kBytesBetweenReports = 128 << 20;
  constexpr int kMostThreads = 8;
  std::vector<std::pair<const Reader::Transfer*, int64_t>> blocks;
  int64_t bytes = 0;
  const auto flush = [&] {
    const int threads = bytes > kBlockBytes ? std::min(pool.size(), kMostThreads) : 1;
    const Memory scratch(threads * scratch_bytes);
    Team::gather(pool, threads, scratch.data(), scratch_bytes, [&](const Team& team) {
      team.parallel_for(std::ssize(blocks), [&](int64_t i, const Team& member) {
        const auto [transfer, offset] = blocks[i];
        body(*transfer, offset, std::min(kBlockBytes, transfer->entry->bytes - offset),
             member.scratch<std::byte>());
      });
    });
    blocks.clear();
    progress(std::exchange(bytes, 0));
  };
  for (const Reader::Transfer& transfer : transfers) {
    const int64_t end = std::min(transfer.end, transfer.entry->bytes);
    const int64_t first = transfer.begin < end ? transfer.begin / kBlockBytes * kBlockBytes : end;
    for (int64_t offset = first; offset < end; offset += kBlockBytes) {
      blocks.emplace_back(&transfer, offset);
      bytes += std::min(kBlockBytes, transfer.entry->bytes - offset);
      if (bytes >= kBytesBetweenReports) flush();
    }
  }
  flush();
}

}  // namespace

Reader::Reader(const Path& path) : file_(File::open(path)) {
  const int64_t size = file_.size();
  try {
    std::string text(std::min<int64_t>(size, 64), ' ');
    file_.read(0, std::as_writable_bytes(std::span(text)));
    require(!text.starts_with("version https://git-lfs"),
            "it is a Git LFS pointer; fetch the real file with git lfs pull");
    require(size >= 10 && text[8] == '{',
            size == 0 ? "it is empty" : "it is not a safetensors file");
    uint64_t length = 0;
    file_.read(0, std::as_writable_bytes(std::span(&length, 1)));
    require(length <= static_cast<uint64_t>(size - 8),
            "it is truncated or damaged: its header claims ", length, " of its ", size, " bytes");
    require(length <= kMaxHeaderBytes, "its header has ", length, " bytes, and the limit is ",
            kMaxHeaderBytes);
    text.resize(length);
    file_.read(8, std::as_writable_bytes(std::span(text)));
    data_start_ = 8 + std::ssize(text);
    header_ = Header::parse(text, size - data_start_);
  } catch (const SystemError&) {
    throw;
  } catch (const Error& error) {
    fail(path.string(), ": ", error.what());
  }
  for (const Entry& entry : header_.entries) by_name_[entry.name] = &entry;
  for (const auto& [alias, owner] : header_.ties) by_name_[alias] = find(owner);
}

const Entry* Reader::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : found->second;
}

std::vector<Reader::Transfer> Reader::everything() const {
  std::vector<Transfer> all;
  all.reserve(header_.entries.size());
  for (const Entry& entry : header_.entries) all.push_back({&entry});
  return all;
}

void Reader::verify(std::span<const Transfer> entries, ThreadPool& pool, Progress progress,
                    const std::byte* mapped) const {
  if (!header_.checksums) return;
  const std::vector<uint32_t>& sums = *header_.checksums;
  for_blocks(entries, pool, mapped != nullptr ? 0 : kBlockBytes, progress,
             [&](const Transfer& transfer, int64_t offset, int64_t bytes, std::byte* scratch) {
               const Entry& entry = *transfer.entry;
               if (mapped == nullptr) read_part(entry, offset, {scratch, scratch + bytes});
               const std::byte* data = mapped != nullptr ? mapped + entry.begin + offset : scratch;
               if (checksum({data, data + bytes}) != sums[entry.first_block + offset / kBlockBytes])
                 fail(path().string(), ": it is damaged: '", entry.name,
                      "' does not match its checksum");
             });
}

void Reader::read(std::span<const Transfer> transfers, ThreadPool& pool, Progress progress) const {
  for_blocks(transfers, pool, 0, progress,
             [&](const Transfer& transfer, int64_t offset, int64_t bytes, std::byte*) {
               const int64_t begin = std::max(offset, transfer.begin);
               const int64_t end = std::min(offset + bytes, transfer.end);
               std::byte* to = transfer.to + (begin - transfer.begin);
               read_part(*transfer.entry, begin, {to, to + (end - begin)});
             });
}

void Reader::read_part(const Entry& entry, int64_t offset, std::span<std::byte> to) const {
  file_.read(data_start_ + entry.begin + offset, to);
}

std::shared_ptr<std::byte> Reader::map() const {
  std::shared_ptr<std::byte> whole = file_.map();
  std::byte* data = whole.get() + data_start_;
  return {std::move(whole), data};
}

}  // namespace strop::store
