#include "runtime/remapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <fstream>
#include <map>
#include <optional>
#include <sstream>
#include <tuple>

#include "runtime/lock.h"

namespace strop {

/// Stays open, so that it is found under whatever name it gets.
struct Remapping::File {
  using State = std::tuple<dev_t, ino_t, off_t, int64_t, int64_t>;

  explicit File(const std::string& path)
      : descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)), first(state()) {}
  ~File() {
    if (descriptor >= 0) close(descriptor);
  }
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  /// Empty unless it is an ordinary file.
  State state() const {
    struct stat now{};
    if (fstat(descriptor, &now) != 0 || !S_ISREG(now.st_mode)) return {};
    return {now.st_dev, now.st_ino, now.st_size, now.st_mtim.tv_sec, now.st_mtim.tv_nsec};
  }

  int descriptor;
  State first;
  std::atomic<bool> has_changed{false};
};

namespace {

struct PlaceInFile {
  std::string path;
  uint64_t inode = 0;
  uint64_t offset = 0;
};

std::optional<PlaceInFile> place_in_file(const void* address) {
  const auto at = reinterpret_cast<uintptr_t>(address);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    std::istringstream fields(line);
    uintptr_t begin = 0;
    uintptr_t end = 0;
    char dash = 0;
    fields >> std::hex >> begin >> dash >> end;
    if (at < begin || at >= end) continue;
    PlaceInFile place;
    std::string permissions;
    std::string device;
    fields >> permissions >> place.offset >> device >> std::dec >> place.inode >> std::ws;
    std::getline(fields, place.path);
    place.offset += at - begin;
    if (permissions.ends_with('p') && place.inode != 0) return place;
    break;
  }
  return std::nullopt;
}

/// Never destroyed: tensors may outlive everything else.
struct Remappings {
  std::map<const void*, std::shared_ptr<const Remapping>> by_address;
  std::map<Remapping::File::State, std::weak_ptr<Remapping::File>> files;

  static Remappings& all() {
    static auto* remappings = new Remappings();
    return *remappings;
  }
};

/// All the mappings of a file share one descriptor.
std::shared_ptr<Remapping::File> shared_file(const std::string& path) {
  auto opened = std::make_shared<Remapping::File>(path);
  const auto lock = lock_runtime();
  auto& files = Remappings::all().files;
  std::erase_if(files, [](const auto& entry) { return entry.second.expired(); });
  if (auto known = files[opened->first].lock()) return known;
  files[opened->first] = opened;
  return opened;
}

}  // namespace

bool is_mapped_from_file(const void* address) { return place_in_file(address).has_value(); }

std::byte* Remapping::map(std::span<const std::byte> bytes) {
  const auto place = place_in_file(bytes.data());
  if (!place) return nullptr;
  auto file = shared_file(place->path);
  const auto [device, inode, size, seconds, nanoseconds] = file->first;
  if (inode != place->inode || place->offset + bytes.size() > static_cast<uint64_t>(size))
    return nullptr;
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t lead = place->offset % page;
  void* start = mmap(nullptr, lead + bytes.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE,
                     file->descriptor, static_cast<off_t>(place->offset - lead));
  if (start == MAP_FAILED) return nullptr;
  const std::span pages(static_cast<std::byte*>(start), lead + bytes.size());
  auto remapping = std::make_shared<const Remapping>(std::move(file), pages);
  std::byte* data = pages.data() + lead;
  if (std::memcmp(data, bytes.data(), bytes.size()) != 0) return nullptr;
  // The first mapping holds only what the file does, and its pages would count as resident twice.
  if (const size_t skipped = (page - lead) % page; bytes.size() > skipped) {
    madvise(const_cast<std::byte*>(bytes.data()) + skipped, (bytes.size() - skipped) / page * page,
            MADV_DONTNEED);
  }
  const auto lock = lock_runtime();
  Remappings::all().by_address.emplace(data, std::move(remapping));
  return data;
}

void Remapping::unmap(void* data) {
  decltype(Remappings::by_address)::node_type dropped;  // Outside the lock.
  const auto lock = lock_runtime();
  dropped = Remappings::all().by_address.extract(data);
}

std::weak_ptr<const Remapping> Remapping::at(const void* data) {
  const auto lock = lock_runtime();
  const auto& known = Remappings::all().by_address;
  const auto found = known.find(data);
  return found != known.end() ? found->second : nullptr;
}

Remapping::Remapping(std::shared_ptr<File> file, std::span<std::byte> pages)
    : file_(std::move(file)), pages_(pages) {}

Remapping::~Remapping() { munmap(pages_.data(), pages_.size()); }

bool Remapping::file_has_changed() const {
  if (!file_->has_changed && file_->state() != file_->first) file_->has_changed = true;
  return file_->has_changed;
}

}  // namespace strop
