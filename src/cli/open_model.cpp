#include <dlfcn.h>

#include <optional>

#include "base/error.h"
#include "cli/commands.h"

namespace strop::cli {

engine::Model open_model(const Request& request) {
  const engine::Options options{request.threads, request.verify};
  try {
    return engine::Model::open(request.file, options);
  } catch (const engine::Error& error) {
    if (error.kind() != engine::Error::Kind::needs_torch) throw;
    // The program's run path leads to where it was installed beside it.
    void* library = dlopen("libstrop_torch.so", RTLD_LAZY);
    using Open = void(const char*, const engine::Options*, std::optional<engine::Model>*);
    auto* open = library != nullptr
                     ? reinterpret_cast<Open*>(dlsym(library, "strop_open_with_torch"))
                     : nullptr;
    std::optional<engine::Model> model;
    if (open != nullptr) open(request.file.c_str(), &options, &model);
    if (!model)
      throw engine::Error(error.kind(),
                          str(error.what(), ", and that could not be loaded: ", dlerror()));
    return *model;
  }
}

}  // namespace strop::cli
