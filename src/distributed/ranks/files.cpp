#include "distributed/ranks/files.h"

#include <ATen/ops/empty.h>
#include <unistd.h>

#include <cstring>
#include <set>

#include "distributed/internals.h"

namespace strop::distributed {
namespace {

namespace fs = std::filesystem;
using Bytes = std::span<std::byte>;

constexpr const char* kSaving = "saving a checkpoint";
constexpr const char* kLoading = "loading a checkpoint";
constexpr int64_t kMessageBytes = 8 << 20;

template <class T>
std::string packed(const std::vector<T>& items) {
  return {reinterpret_cast<const char*>(items.data()), items.size() * sizeof(T)};
}

template <class T>
std::vector<T> unpacked(const std::string& text) {
  std::vector<T> items(text.size() / sizeof(T));
  if (!items.empty()) std::memcpy(items.data(), text.data(), text.size());
  return items;
}

at::Tensor new_buffer(int64_t bytes) { return at::empty({bytes}, at::dtype(at::kByte)); }

Bytes bytes_in(const at::Tensor& buffer) {
  return {static_cast<std::byte*>(buffer.mutable_data_ptr()), buffer.nbytes()};
}

/// Puts off a failure on this rank until the others are no longer waiting for its messages.
class Setback {
 public:
  void attempt(FunctionRef<void()> step) {
    try {
      if (!error_) step();
    } catch (const std::exception&) {
      error_ = std::current_exception();
    }
  }
  void raise() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::exception_ptr error_;
};

/// What one rank has of one entry. All are bytes, but for the number of the entry's first checksum.
struct Extent {
  int64_t entry_start;  // In the file.
  int64_t entry_bytes;
  int64_t first_block;
  int64_t begin;  // In the entry.
  int64_t bytes;
};

/// A stretch of one of a rank's extents.
struct Piece {
  size_t extent;
  int64_t offset;
  int64_t bytes;
};

/// The stretch of an extent that a rank other than 0 writes itself. A client of NFS may send a
/// whole page for a write to a part of it, so a page that ranks share is written by rank 0 alone.
std::pair<int64_t, int64_t> whole_pages_in(const Extent& extent) {
  constexpr int64_t kLargestPage = 64 << 10;
  const int64_t start = extent.entry_start + extent.begin;
  const int64_t first = round_up(start, kLargestPage);
  const int64_t last = (start + extent.bytes) / kLargestPage * kLargestPage;
  if (first >= last) return {0, 0};
  return {first - start, last - start};
}

/// What such a rank leaves to rank 0, a message at a time.
std::vector<std::vector<Piece>> relayed_from(const std::vector<Extent>& extents, bool has_file) {
  std::vector<std::vector<Piece>> messages;
  int64_t room = 0;
  const auto add = [&](size_t extent, int64_t offset, int64_t end) {
    while (offset < end) {
      if (room == 0) {
        messages.emplace_back();
        room = kMessageBytes;
      }
      const int64_t bytes = std::min(room, end - offset);
      messages.back().push_back({extent, offset, bytes});
      offset += bytes;
      room -= bytes;
    }
  };
  for (size_t i = 0; i < extents.size(); ++i) {
    const auto [begin, end] = has_file ? whole_pages_in(extents[i]) : std::pair<int64_t, int64_t>();
    add(i, 0, begin);
    add(i, end, extents[i].bytes);
  }
  return messages;
}

/// Writes extents, one after the other, and sums them.
class Writing {
 public:
  Writing(const store::File& file, std::vector<uint32_t>& sums, store::Progress progress)
      : file_(file), sums_(sums), progress_(progress) {}

  /// `data` starts `offset` bytes into the extent.
  void write(const Extent& extent, int64_t offset, Bytes data) {
    constexpr int64_t kSyncBytes = 16 << 20;
    int64_t at = extent.begin + offset;
    const int64_t position = extent.entry_start + at;
    file_.write(position, data);
    if (position != unsynced_end_) flush(position);
    unsynced_end_ += std::ssize(data);
    if (unsynced_end_ - unsynced_begin_ >= kSyncBytes) flush(unsynced_end_);
    while (!data.empty()) {
      const int64_t block = at / store::kBlockBytes;
      const int64_t end = std::min((block + 1) * store::kBlockBytes, extent.entry_bytes);
      const int64_t count = std::min(end - at, std::ssize(data));
      at += count;
      sums_.at(extent.first_block + block) ^=
          store::checksum_share(store::checksum(data.first(count)), end - at);
      data = data.subspan(count);
    }
  }

  void flush(int64_t next) {
    if (unsynced_end_ > unsynced_begin_) {
      file_.start_sync(unsynced_begin_, unsynced_end_ - unsynced_begin_);
      progress_(unsynced_end_ - unsynced_begin_);
    }
    unsynced_begin_ = unsynced_end_ = next;
  }

 private:
  const store::File& file_;
  std::vector<uint32_t>& sums_;
  store::Progress progress_;
  int64_t unsynced_begin_ = 0;
  int64_t unsynced_end_ = 0;
};

class Saving {
 public:
  Saving(Group& group, store::Path path) : group_(group), path_(std::move(path)) {}

  /// Rank 0 lays out and creates the file, and tells the others where their slices go.
  void plan(const NamedTensors& tensors, const Slices& slices,
            const std::map<std::string, std::string>& metadata) {
    std::vector<const at::Tensor*> stored;
    group_.together(kSaving, [&] { std::tie(header_, stored) = header_for(tensors, slices); });
    std::map<std::string, size_t> sliced;  // The ranks' states may be in different orders.
    for (size_t i = 0; i < stored.size(); ++i) {
      if (slices.contains(header_.entries[i].name)) sliced[header_.entries[i].name] = i;
    }
    std::string lines;
    for (const auto& [name, i] : sliced)
      lines +=
          str("'", name, "' of ", header_.entries[i].type->name, header_.entries[i].sizes, "\n");
    group_.require_same(kSaving, lines);

    int64_t start = 0;
    group_.together(kSaving, [&] {
      if (group_.rank() > 0) return;
      header_.metadata = metadata;
      const int64_t data_bytes = header_.lay_out();
      start = std::ssize(header_.encode());
      own_file_.emplace(path_, !sliced.empty() && group_.size() > 1).reserve(start + data_bytes);
    });
    const auto extent_of = [&](size_t i) {
      const store::Entry& entry = header_.entries[i];
      return Extent{start + entry.begin, entry.bytes, static_cast<int64_t>(entry.first_block), 0,
                    entry.bytes};
    };
    for (const auto& [name, i] : sliced) extents_.push_back(extent_of(i));
    extents_ = unpacked<Extent>(group_.broadcast(kSaving, packed(extents_)));
    std::vector<std::string> names;
    for (const auto& [name, i] : sliced) {
      Extent& extent = extents_[sources_.size()];
      extent.begin = slices.at(name).begin * static_cast<int64_t>(stored[i]->itemsize());
      extent.bytes = static_cast<int64_t>(stored[i]->nbytes());
      sources_.push_back(stored[i]);
      names.push_back(name);
    }
    for (const std::string& text : group_.all_gather(kSaving, packed(extents_)))
      ranks_.push_back(unpacked<Extent>(text));
    drop_duplicates();
    check_cover(names);
    for (size_t i = 0; group_.rank() == 0 && i < stored.size(); ++i) {
      if (sliced.contains(header_.entries[i].name)) continue;
      extents_.push_back(extent_of(i));
      sources_.push_back(stored[i]);
    }
    const size_t blocks = header_.checksums.value_or(std::vector<uint32_t>()).size();
    sums_.resize(std::stoull(group_.broadcast(kSaving, str(blocks))));
  }

  void write(store::Progress progress) {
    // The name is random, so a rank that finds it has the very file.
    const std::string name =
        group_.broadcast(kSaving, own_file_ ? own_file_->temporary().filename().string() : "");
    std::error_code ignored;
    const fs::path folder =
        fs::weakly_canonical(fs::absolute(path_, ignored), ignored).parent_path();
    const auto joined = own_file_ ? std::nullopt : store::File::join(folder / name);
    const store::File* file = own_file_ ? &*own_file_ : joined ? &*joined : nullptr;
    const auto lacking = group_.all_gather(kSaving, std::string(file == nullptr ? "no file" : ""));

    Setback setback;
    std::optional<Writing> writing;
    if (file != nullptr) {
      writing.emplace(*file, sums_, progress);
      setback.attempt([&] { write_own(*writing); });
    }
    for (int rank = 1; rank < group_.size(); ++rank) {
      for (const auto& pieces : relayed_from(ranks_[rank], lacking[rank].empty()))
        relay(rank, pieces, writing ? &*writing : nullptr, setback);
    }
    group_.together(kSaving, [&] {
      setback.raise();
      if (writing) writing->flush(0);
      if (file != nullptr) file->sync();
    });
  }

  void commit() {
    const std::vector<std::string> shares = group_.all_gather(kSaving, packed(sums_));
    group_.together(kSaving, [&] {
      if (!own_file_) return;
      std::vector<uint32_t>& sums = header_.checksums.emplace(sums_.size());
      for (const std::string& text : shares)
        std::ranges::transform(sums, unpacked<uint32_t>(text), sums.begin(), std::bit_xor());
      const std::string text = header_.encode();
      own_file_->write(0, std::as_bytes(std::span(text)));
      own_file_->commit();
    });
  }

 private:
  /// Of the replicas of a slice, the first is written.
  void drop_duplicates() {
    for (size_t i = 0; i < extents_.size(); ++i) {
      std::set<std::pair<int64_t, int64_t>> seen;
      for (std::vector<Extent>& rank : ranks_) {
        if (!seen.emplace(rank[i].begin, rank[i].bytes).second) rank[i].bytes = 0;
      }
    }
    extents_ = ranks_[group_.rank()];
  }

  void check_cover(const std::vector<std::string>& names) const {
    for (size_t i = 0; i < names.size(); ++i) {
      int64_t end = 0;
      for (const std::vector<Extent>& rank : ranks_) {
        if (rank[i].bytes > 0) end = rank[i].begin == end ? end + rank[i].bytes : INT64_MIN;
      }
      require(end == extents_[i].entry_bytes, "the ranks' slices of '", names[i],
              "' do not add up to it");
    }
  }

  /// In the file's order. What is summed is a private copy, as in `write_file`.
  void write_own(Writing& writing) const {
    const at::Tensor buffer = new_buffer(store::kBlockBytes);
    Dims order = natural_order(extents_.size());
    std::ranges::sort(order, {}, [&](int64_t i) { return extents_[i].entry_start; });
    for (const int64_t i : order) {
      const auto [begin, end] = group_.rank() > 0 ? whole_pages_in(extents_[i])
                                                  : std::pair(int64_t{0}, extents_[i].bytes);
      TensorStream stream(*sources_[i]);
      stream.skip(begin);
      for (int64_t offset = begin; offset < end; offset += store::kBlockBytes) {
        const Bytes data = bytes_in(buffer).first(std::min(store::kBlockBytes, end - offset));
        stream.read(data);
        writing.write(extents_[i], offset, data);
      }
    }
  }

  /// Rank 0 writes for another.
  void relay(int rank, const std::vector<Piece>& pieces, Writing* writing, Setback& setback) const {
    int64_t bytes = 0;
    for (const Piece& piece : pieces) bytes += piece.bytes;
    const at::Tensor buffer = new_buffer(bytes);
    const auto for_pieces = [&](const auto& step) {
      Bytes rest = bytes_in(buffer);
      for (const Piece& piece : pieces) {
        setback.attempt([&] { step(piece, rest.first(piece.bytes)); });
        rest = rest.subspan(piece.bytes);
      }
    };
    std::vector<Message> messages;
    if (group_.rank() == 0) messages.push_back(Message::from(rank, buffer));
    if (group_.rank() == rank) {
      for_pieces([&](const Piece& piece, Bytes data) {
        TensorStream stream(*sources_[piece.extent]);
        stream.skip(piece.offset);
        stream.read(data);
      });
      messages.push_back(Message::to(0, buffer));
    }
    group_.exchange(kSaving, messages);
    if (group_.rank() > 0) return;
    for_pieces([&](const Piece& piece, Bytes data) {
      writing->write(ranks_[rank][piece.extent], piece.offset, data);
    });
  }

  Group& group_;
  store::Path path_;
  store::Header header_;  // Only rank 0's is laid out.
  std::optional<store::AtomicFile> own_file_;
  std::vector<Extent> extents_;  // This rank's, with the sliced entries first.
  std::vector<const at::Tensor*> sources_;
  std::vector<std::vector<Extent>> ranks_;  // Of the sliced entries.
  std::vector<uint32_t> sums_;              // This rank's shares.
};

/// Tells files apart without reading them whole: Strop's have their checksums at the start, and
/// torch's at the end. Empty for what is not a readable file.
std::string fingerprint(const store::Path& path) {
  try {
    const store::File file = store::File::open(path);
    uint64_t header = 0;
    if (file.size() >= 8) file.read(0, std::as_writable_bytes(std::span(&header, 1)));
    header = header <= store::kMaxHeaderBytes ? header : 0;
    std::vector<std::byte> start(std::min<int64_t>(file.size(), header + store::kBlockBytes));
    file.read(0, start);
    std::vector<std::byte> end(std::min<int64_t>(file.size(), store::kBlockBytes));
    file.read(file.size() - std::ssize(end), end);
    return str(file.size(), " ", store::checksum(start), " ", store::checksum(end));
  } catch (const Error&) {
    return "";
  }
}

}  // namespace

void save_together(Group& group, const store::Path& path, const NamedTensors& tensors,
                   const Slices& slices, const std::map<std::string, std::string>& metadata,
                   store::Progress progress) {
  const Unobserved unobserved;
  Saving saving(group, path);
  saving.plan(tensors, slices, metadata);
  saving.write(progress);
  saving.commit();
}

SharedFile::SharedFile(Group& group, const store::Path& path) : path_(path) {
  if (group.size() == 1) return;
  const Unobserved unobserved;
  const std::string own = fingerprint(path);
  const std::string original = group.broadcast(kLoading, own);
  const bool has_same_name = group.broadcast(kLoading, path.string()) == path.string();
  const bool lacks = !original.empty() && own != original && (own.empty() || has_same_name);
  const auto lacking = group.all_gather(kLoading, std::string(lacks ? "no file" : ""));
  if (std::ranges::all_of(lacking, &std::string::empty)) return;

  Setback setback;
  std::optional<store::File> source;
  setback.attempt([&] {
    if (group.rank() == 0) source.emplace(store::File::open(path));
    if (!lacks) return;
    const std::string name = str(path.filename().string(), "-", group.rank());
    try {
      copy_.emplace(path.parent_path() / name, true);
    } catch (const store::SystemError&) {
      copy_.emplace(fs::temp_directory_path() / str(name, "-", getpid()), true);
    }
  });
  const int64_t size = std::stoll(original);
  const at::Tensor buffer = new_buffer(kMessageBytes);
  for (int64_t offset = 0; offset < size; offset += kMessageBytes) {
    const at::Tensor data = buffer.narrow(0, 0, std::min(kMessageBytes, size - offset));
    std::vector<Message> messages;
    if (lacks) messages.push_back(Message::from(0, data));
    for (const int peer : group.peers()) {
      if (group.rank() == 0 && !lacking[peer].empty()) messages.push_back(Message::to(peer, data));
    }
    if (source) setback.attempt([&] { source->read(offset, bytes_in(data)); });
    group.exchange(kLoading, messages);
    if (copy_) setback.attempt([&] { copy_->write(offset, bytes_in(data)); });
  }
  group.together(kLoading, [&] { setback.raise(); });
}

}  // namespace strop::distributed
