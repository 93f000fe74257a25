// Exported files that leave out the originals of their narrowed weights.
#pragma once

#include "store/reader.h"

namespace strop::store {

inline constexpr const char* kOmittedKey = "strop.omitted";
/// Such a file has this version in place of `kFormatVersion`, so that a release which would take it
/// for a whole checkpoint refuses it.
inline constexpr int kVersionWithOmissions = 2;

/// Of one of Strop's own files.
int format_version(const Header& header);

/// The names that have no tensor. Throws if the file's list of them is not valid.
std::vector<std::string> omitted_from(const Reader& file);

/// Throws if there are any, saying that the file therefore cannot serve this purpose.
void require_originals(const Reader& file, std::string_view purpose);

}  // namespace strop::store
