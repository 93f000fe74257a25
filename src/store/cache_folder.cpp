#include "store/cache_folder.h"

#include <libdeflate.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

namespace strop::store {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSuffix = ".capture";

bool is_private(const struct stat& facts) {
  return (facts.st_uid == geteuid() || facts.st_uid == 0) &&
         (facts.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

bool is_private_folder(const Path& path) {
  struct stat facts{};
  return lstat(path.c_str(), &facts) == 0 && S_ISDIR(facts.st_mode) && is_private(facts);
}

void make_private_folders(const Path& path) {
  std::error_code ignored;
  if (!path.has_relative_path() || fs::exists(path, ignored)) return;
  make_private_folders(path.parent_path());
  mkdir(path.c_str(), S_IRWXU);
}

/// The first line of an entry. With its name there, a renamed one is not taken for another.
std::string seal(const std::string& name, std::string_view contents) {
  return str(name, " ", contents.size(), " ", libdeflate_crc32(0, contents.data(), contents.size()),
             "\n");
}

class EntryFile : public File {
 public:
  explicit EntryFile(const Path& path) : File(File::open(path)) {}

  bool is_trusted() const {
    struct stat facts{};
    return fstat(descriptor_, &facts) == 0 && is_private(facts);
  }
};

class NewEntryFile : public AtomicFile {
 public:
  explicit NewEntryFile(const Path& path) : AtomicFile(path) {
    fchmod(descriptor_, S_IRUSR | S_IWUSR);
  }
};

}  // namespace

std::optional<CacheFolder> CacheFolder::of_user() {
  // NOLINTBEGIN(concurrency-mt-unsafe): callers hold the GIL.
  const char* given = std::getenv("STROP_CACHE_DIR");
  const char* caches = std::getenv("XDG_CACHE_HOME");
  const char* home = std::getenv("HOME");
  // NOLINTEND(concurrency-mt-unsafe)
  const bool has_home = home != nullptr && *home == '/';
  if (given != nullptr) {
    const std::string_view path = given;
    if (path.empty()) return std::nullopt;
    return CacheFolder(has_home && path.starts_with("~/") ? Path(home) / path.substr(2) : path);
  }
  if (caches != nullptr && *caches == '/') return CacheFolder(Path(caches) / "strop");
  if (has_home) return CacheFolder(Path(home) / ".cache" / "strop");
  return std::nullopt;
}

CacheFolder::CacheFolder(const Path& root, int64_t most_bytes)
    : folder_(root / "captures"), most_bytes_(most_bytes) {}

std::vector<CacheFolder::Entry> CacheFolder::entries() const {
  std::vector<Entry> found;
  if (!is_private_folder(folder_)) return found;
  std::error_code error;
  for (fs::directory_iterator at(folder_, error), end; !error && at != end; at.increment(error)) {
    std::error_code gone;  // Another process may be evicting it.
    const auto bytes = static_cast<int64_t>(at->file_size(gone));
    std::string name = at->path().filename();
    if (!gone && name.ends_with(kSuffix))
      found.push_back({at->last_write_time(gone), std::move(name), bytes});
  }
  std::ranges::sort(found, std::greater(), &Entry::used);
  return found;
}

std::vector<std::string> CacheFolder::names(std::string_view key) const {
  std::vector<std::string> found;
  const std::string start = str(key, "-");
  for (Entry& entry : entries()) {
    if (entry.name.starts_with(start)) found.push_back(std::move(entry.name));
  }
  return found;
}

std::optional<std::string> CacheFolder::read(const std::string& name) const {
  try {
    const EntryFile file(folder_ / name);
    if (!file.is_trusted() || file.size() > most_bytes_) return std::nullopt;
    std::string bytes(file.size(), '\0');
    file.read(0, std::as_writable_bytes(std::span(bytes)));
    std::string contents = bytes.substr(bytes.find('\n') + 1);
    if (!bytes.starts_with(seal(name, contents))) return std::nullopt;
    return contents;
  } catch (const Error&) {
    return std::nullopt;
  }
}

void CacheFolder::note_use(const std::string& name) const {
  std::error_code read_only;
  fs::last_write_time(folder_ / name, fs::file_time_type::clock::now(), read_only);
}

bool CacheFolder::write(const std::string& key, const std::string& variant,
                        std::string_view contents) const {
  make_private_folders(folder_);
  const std::string name = str(key, "-", variant, kSuffix);
  const std::string bytes = seal(name, contents).append(contents);
  if (!is_private_folder(folder_) || std::ssize(bytes) > most_bytes_) return false;
  std::error_code ignored;
  int64_t total = std::ssize(bytes);
  for (const Entry& entry : entries()) {
    total += entry.name == name ? 0 : entry.bytes;
    if (total > most_bytes_) fs::remove(folder_ / entry.name, ignored);
  }
  if (!fs::is_regular_file(fs::symlink_status(folder_ / name, ignored)))
    fs::remove(folder_ / name, ignored);
  try {
    NewEntryFile file(folder_ / name);
    file.write(0, std::as_bytes(std::span(bytes)));
    file.commit();
    note_use(name);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace strop::store
