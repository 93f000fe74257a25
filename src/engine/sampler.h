#pragma once

#include <random>

#include "strop/engine.h"

namespace strop::engine {

/// What a file says about generating, besides its programs.
struct Rules {
  /// Throws unless the text is valid.
  static Rules parse(std::string_view text);
  /// These throw if an id, or a setting, is out of range.
  void check(std::span<const int64_t> ids, const char* what) const;
  void check(const GenerationSettings& given) const;

  GenerationSettings settings;
  int64_t vocabulary = 0;
  // Lengths, of which 0 is no limit. The first two are the model's, for each side.
  int64_t positions = 0;
  int64_t source_positions = 0;
  int64_t max_length = 0;
  int64_t min_length = 0;
  /// What a decoder starts with. Where there are several ids, as for Whisper's languages, the
  /// likeliest is taken.
  std::vector<std::vector<int64_t>> start;
  std::vector<int64_t> suppressed;
  std::vector<int64_t> suppressed_first;
  std::vector<int64_t> forced_second;  ///< Of the whole sequence.
  std::vector<int64_t> forced_last;
};

/// Chooses the tokens of one turn, as Transformers' logits processors would.
class Sampler {
 public:
  /// The turn adds up to `count` ids to the `length` that there are.
  Sampler(const Rules& rules, const GenerationSettings& settings, int64_t length, int64_t count);

  /// It overwrites the logits.
  int64_t next(std::span<float> logits, std::span<const int64_t> ids);

 private:
  struct Candidate {
    double weight;
    int64_t id;
  };

  void penalise(std::span<float> logits, std::span<const int64_t> ids);
  void restrict(std::span<float> logits, int64_t length) const;
  int64_t draw(std::span<const float> logits, float best);

  const Rules& rules_;
  const GenerationSettings& settings_;
  int64_t begin_;
  int64_t end_;
  std::mt19937_64 random_;
  std::vector<float> floats_;
  std::vector<Candidate> candidates_;
};

}  // namespace strop::engine
