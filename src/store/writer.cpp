#include "store/writer.h"

#include <algorithm>
#include <utility>

#include "base/memory.h"

namespace strop::store {

void write_file(const Path& path, Header header, Source source, Progress progress) {
  constexpr int64_t kSyncBytes = 16 << 20;
  const int64_t data_bytes = header.lay_out();
  const int64_t start = std::ssize(header.encode());
  AtomicFile file(path);
  file.reserve(start + data_bytes);

  // What is summed is a private copy, so the file is whole even if a tensor changes meanwhile.
  const Memory buffer(2 * kBlockBytes);
  int64_t held = 0;
  int64_t written = start;
  int64_t synced = start;
  const auto flush = [&] {
    file.write(written, {buffer.data(), buffer.data() + held});
    written += std::exchange(held, 0);
    if (written - synced < kSyncBytes && written < start + data_bytes) return;
    file.start_sync(synced, written - synced);
    progress(written - std::exchange(synced, written));
  };
  Dims order = natural_order(header.entries.size());
  std::ranges::sort(order, {}, [&](int64_t i) { return header.entries[i].begin; });
  std::vector<uint32_t> sums = header.checksums.value_or(std::vector<uint32_t>());
  for (const int64_t i : order) {
    const Entry& entry = header.entries[i];
    for (int64_t offset = 0; offset < entry.bytes; offset += kBlockBytes) {
      const std::span block(buffer.data() + held, std::min(kBlockBytes, entry.bytes - offset));
      source(i, offset, block);
      sums[entry.first_block + offset / kBlockBytes] = checksum(block);
      held += std::ssize(block);
      if (held >= kBlockBytes) flush();
    }
  }
  flush();
  header.checksums = std::move(sums);
  const std::string text = header.encode();
  file.write(0, std::as_bytes(std::span(text)));
  file.commit();
}

}  // namespace strop::store
