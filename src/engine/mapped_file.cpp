#include "engine/mapped_file.h"

#include <cstring>

#include "passes/lay_out_weights.h"

namespace strop::engine {

MappedFile::MappedFile(const store::Reader& file, const Options& options)
    : pool_(OwnPool::of(options.threads)), mapped_(file.map()) {
  if (options.verify) file.verify(file.everything(), *pool_, [](int64_t) {}, mapped_.get());
}

std::unique_ptr<const PlainPackage> MappedFile::load(const store::Reader& file,
                                                     const std::string& key) {
  Package package = Package::read(file, key);
  std::vector<std::string> foreign;
  for (const auto& entry : package.torch_ops()) foreign.push_back(entry.first);
  if (!foreign.empty())
    throw Error(Error::Kind::needs_torch,
                str(file.path().string(), ": it needs libtorch for ", foreign));
  Fusions ignored;
  for (Package::Part& part : package.programs) lay_out_weights(part.graph, ignored);
  return std::make_unique<const PlainPackage>(
      std::move(package), [&](const std::string& name, strop::DType dtype) {
        const store::Entry& entry = *file.find(name);
        std::byte* data = mapped_.get() + entry.begin;
        if (reinterpret_cast<uintptr_t>(data) % size_of(dtype) != 0 && entry.bytes > 0) {
          const auto [copy, is_new] = aligned_.try_emplace(entry.begin, entry.bytes);
          if (is_new) std::memcpy(copy->second.data(), data, entry.bytes);
          data = copy->second.data();
        }
        return View{{mapped_, data}, dtype, Layout::contiguous(entry.sizes)};
      });
}

}  // namespace strop::engine
