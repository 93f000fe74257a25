#pragma once

#include "engine/plain_package.h"
#include "engine/sampler.h"

namespace strop::engine {

/// What is behind a `Generator`. Immutable.
///
/// The encoder takes one sequence. The step takes 1 x n ids, then the encoder's results, then the
/// KV cache; it gives the last position's logits in float32, and then the longer cache.
class Decoder {
 public:
  /// `encoder` may be null. `owner` keeps the pool and the weights alive.
  Decoder(Rules rules, std::unique_ptr<const PlainPackage> step,
          std::unique_ptr<const PlainPackage> encoder, ThreadPool& pool,
          std::shared_ptr<const void> owner);

  static std::shared_ptr<const Decoder> open(const store::Reader& file, const Options& options);
  static Generator generator_of(std::shared_ptr<const Decoder> decoder) {
    return Generator(std::move(decoder));
  }

  /// The step's inputs for a new sequence, with no ids yet. `source` is null without an encoder.
  std::vector<View> first_inputs(const Tensor* source) const;

  const std::shared_ptr<const void> owner;
  const Rules rules;
  const std::unique_ptr<const PlainPackage> step;
  const std::unique_ptr<const PlainPackage> encoder;
  ThreadPool& pool;
  std::optional<InputInfo> source;

 private:
  std::vector<View> empty_cache_;
};

}  // namespace strop::engine
