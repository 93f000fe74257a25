#include "store/omissions.h"

#include <nlohmann/json.hpp>

namespace strop::store {

int format_version(const Header& header) {
  return header.metadata.contains(kOmittedKey) ? kVersionWithOmissions : kFormatVersion;
}

std::vector<std::string> omitted_from(const Reader& file) {
  const auto text = file.header().metadata.find(kOmittedKey);
  if (text == file.header().metadata.end()) return {};
  const auto names = nlohmann::json::parse(text->second, nullptr, false);
  const auto is_absent = [&](const nlohmann::json& name) {
    return name.is_string() && file.find(name.get_ref<const std::string&>()) == nullptr;
  };
  require(names.is_array() && !names.empty() && std::all_of(names.begin(), names.end(), is_absent),
          file.path().string(), ": its list of omitted tensors is not valid");
  return names.get<std::vector<std::string>>();
}

void require_originals(const Reader& file, std::string_view purpose) {
  const std::vector<std::string> names = omitted_from(file);
  if (names.empty()) return;
  fail(file.path().string(), ": it cannot ", purpose,
       ": it was exported with keep_originals=False, which left out '", names[0], "'",
       names.size() > 1 ? str(" and ", names.size() - 1, " more") : "");
}

}  // namespace strop::store
