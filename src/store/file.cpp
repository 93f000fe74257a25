#include "store/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <random>
#include <system_error>
#include <utility>

namespace strop::store {
namespace {

void check(bool succeeded, const Path& path) {
  if (!succeeded) throw SystemError(errno, path);
}

}  // namespace

SystemError::SystemError(int code, const Path& path)
    : Error(str(path.string(), ": ", std::generic_category().message(code))),
      code(code),
      path(path) {}

File File::open(const Path& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  File file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK), path);
  struct stat facts{};
  check(file.descriptor_ >= 0 && fstat(file.descriptor_, &facts) == 0, path);
  if (S_ISDIR(facts.st_mode)) throw SystemError(EISDIR, path);
  require(S_ISREG(facts.st_mode), path.string(), " is not a regular file");
  return file;
}

std::optional<File> File::join(const Path& temporary) {
  File file(::open(temporary.c_str(), O_WRONLY | O_CLOEXEC | O_NOFOLLOW), temporary);
  return file.descriptor_ >= 0 ? std::optional(std::move(file)) : std::nullopt;
}

File::File(File&& other) noexcept
    : descriptor_(std::exchange(other.descriptor_, -1)), path_(std::move(other.path_)) {}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

int64_t File::size() const {
  struct stat facts{};
  check(fstat(descriptor_, &facts) == 0, path_);
  return facts.st_size;
}

void File::read(int64_t offset, std::span<std::byte> to) const {
  while (!to.empty()) {
    const ssize_t count = pread(descriptor_, to.data(), to.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    check(count >= 0, path_);
    require(count > 0, path_.string(), " was cut short while it was being read");
    to = to.subspan(count);
    offset += count;
  }
}

void File::write(int64_t offset, std::span<const std::byte> from) const {
  while (!from.empty()) {
    const ssize_t count = pwrite(descriptor_, from.data(), from.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    check(count > 0, path_);
    from = from.subspan(count);
    offset += count;
  }
}

std::shared_ptr<std::byte> File::map() const {
  const int64_t bytes = size();
  void* data =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, descriptor_, 0);
  check(data != MAP_FAILED, path_);
  return {static_cast<std::byte*>(data), [bytes](std::byte* mapped) { munmap(mapped, bytes); }};
}

void File::start_sync(int64_t offset, int64_t bytes) const {
  sync_file_range(descriptor_, offset, bytes, SYNC_FILE_RANGE_WRITE);
}

void File::sync() const { check(fsync(descriptor_) == 0, path_); }

AtomicFile::AtomicFile(const Path& path, bool is_shared) : File(-1, path) {
  std::error_code error;
  // `weakly_canonical` does not follow a link to a file that is yet to be made.
  constexpr int kMostLinks = 40;
  Path real = std::filesystem::absolute(path, error);
  for (int links = 0; links < kMostLinks && std::filesystem::is_symlink(real, error); ++links)
    real = real.parent_path() / std::filesystem::read_symlink(real, error);
  target_ = std::filesystem::weakly_canonical(real, error);
  if (error) throw SystemError(error.value(), path);
  struct stat old{};
  const bool replaces = stat(target_.c_str(), &old) == 0;
  if (!target_.has_filename() || (replaces && S_ISDIR(old.st_mode)))
    throw SystemError(EISDIR, path);
  require(!replaces || S_ISREG(old.st_mode), path.string(), " is not a regular file");

  std::random_device random;
  const std::string stem =
      str(".strop-", std::hex, std::filesystem::hash_value(target_.filename()), "-");
  temporary_ = target_.parent_path() / str(stem, std::hex, random(), random(), ".partial");
  if (is_shared) {
    for (const auto& entry : std::filesystem::directory_iterator(target_.parent_path(), error)) {
      if (entry.path().filename().string().starts_with(stem)) unlink(entry.path().c_str());
    }
  }
  // A file with no name vanishes with its process. It is linked through /proc, and not every file
  // system has the like.
  if (!is_shared && access("/proc/self/fd", X_OK) == 0)
    descriptor_ = ::open(target_.parent_path().c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0666);
  if (descriptor_ < 0) {
    descriptor_ = ::open(temporary_.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0666);
    check(descriptor_ >= 0, path);
    is_named_ = true;
  }
  if (replaces) fchmod(descriptor_, old.st_mode & 0777U);
}

AtomicFile::~AtomicFile() {
  if (is_named_) unlink(temporary_.c_str());
}

void AtomicFile::reserve(int64_t bytes) const {
  if (fallocate(descriptor_, 0, 0, bytes) != 0)
    check(errno != ENOSPC && errno != EDQUOT && errno != EFBIG, path_);
}

void AtomicFile::commit() {
  sync();
  check(is_named_ || linkat(AT_FDCWD, str("/proc/self/fd/", descriptor_).c_str(), AT_FDCWD,
                            temporary_.c_str(), AT_SYMLINK_FOLLOW) == 0,
        path_);
  is_named_ = true;
  check(rename(temporary_.c_str(), target_.c_str()) == 0, path_);
  is_named_ = false;
  const int folder = ::open(target_.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) return;  // It may be written and not read.
  const int code = fsync(folder) == 0 ? 0 : errno;
  close(folder);
  if (code != 0 && code != EINVAL) throw SystemError(code, path_);
}

}  // namespace strop::store
