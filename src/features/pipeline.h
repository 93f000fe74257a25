#pragma once

#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/layout.h"
#include "kernels/scores.h"

/// Transforms of raw features; docs/features.md defines them and the form of a declaration.
namespace strop::features {

enum class Kind : uint8_t {
  fill_missing,
  clamp,
  log,
  logit,
  normalise,
  box_cox,
  bucketize,
  one_hot,
  sigrid_hash,
  map_id,
  firstx,
  ngram,
  hashed_cross,
  score,
};

struct Chain;

/// Each kind uses the fields that are named like its arguments.
struct Step {
  Kind kind;
  std::string_view name;
  kernels::Score score{};
  int64_t n = 0;  ///< Also `classes`, `buckets` and the `size` of a fitted vocabulary.
  int64_t salt = 0;
  int64_t max_value = 0;  ///< Also `unknown_buckets`.
  int64_t min_count = 1;
  // These hold any int64 or double exactly.
  long double value = 0;  ///< Also `offset` and `eps`.
  long double min = -std::numeric_limits<double>::infinity();
  long double max = std::numeric_limits<double>::infinity();
  std::vector<size_t> tables;
  /// The other features that it reads: `other`; or `matching`, `matching_scores` and `scores`.
  std::vector<Chain> operands;
};

struct Chain {
  size_t input;
  std::vector<Step> steps;

  /// The inputs of which any that is a list makes the result a list.
  std::vector<size_t> list_sources() const;
};

struct Feature {
  std::string name;
  Chain chain;
};

/// An owned tensor of float32, float64, int32 or int64.
struct Array {
  DType dtype;
  Dims sizes;
  std::vector<std::byte> bytes;
};

/// An argument that is passed with each call as a tensor, so that it can live in a state dict.
struct Table {
  size_t feature;
  int step;  ///< Counts the feature's steps, those of its operands too, as they are written.
  std::string argument;
  bool is_fitted = false;
  /// It was written out in decimals, which stand for the nearest numbers of the feature's type.
  bool is_written = false;
  std::optional<Array> literal;  ///< Its contents, if the declaration has them.
  int64_t reference = -1;        ///< k, if the declaration says {"tensor": k}.
};

/// A parsed declaration. Immutable.
class Pipeline {
 public:
  /// Throws, naming the feature and the argument, on any mistake.
  explicit Pipeline(std::string_view json);
  /// The same, parsing each text only once while it is in use. Safe from many threads.
  static std::shared_ptr<const Pipeline> cached(std::string_view json);

  std::vector<Feature> features;
  std::vector<std::string> inputs;  ///< In the order in which they are first named.
  std::vector<Table> tables;
  /// The declaration without the contents of its tables.
  std::string outline;
};

/// Runs `body`, and puts the feature's name in front of its error.
template <class Body>
decltype(auto) naming(const std::string& feature, const Body& body) {
  try {
    return body();
  } catch (const Error& error) {
    // A function of one step is a pipeline too, whose only feature has the op's name.
    if (feature.starts_with("strop::")) throw;
    fail("feature '", feature, "': ", error.what());
  }
}

}  // namespace strop::features
