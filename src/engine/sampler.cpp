#include "engine/sampler.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/layout.h"

namespace strop::engine {
namespace {

constexpr float kNever = -HUGE_VALF;

/// The first of the highest, or of the NaNs. Most blocks are passed over in one vectorised test.
int64_t highest_of(std::span<const float> logits) {
  constexpr size_t kBlock = 64;
  size_t best = 0;
  for (size_t begin = 0; begin < logits.size() && !std::isnan(logits[best]); begin += kBlock) {
    const size_t end = std::min(begin + kBlock, logits.size());
    const float top = logits[best];
    int beaten = 0;
    for (size_t i = begin; i < end; ++i) beaten += static_cast<int>(logits[i] <= top);
    for (size_t i = begin; i < end && beaten < static_cast<int>(end - begin); ++i) {
      if (!(logits[i] <= logits[best]) && !std::isnan(logits[best])) best = i;
    }
  }
  return static_cast<int64_t>(best);
}

}  // namespace

Rules Rules::parse(std::string_view text) try {
  const auto shallow = [](int depth, auto, const auto&) {
    require(depth < 8, "they are nested too deeply");
    return true;
  };
  const nlohmann::json json = nlohmann::json::parse(text, shallow);
  Rules rules;
  const auto read = [&](const char* name, auto& field) { json.at(name).get_to(field); };
  if (!json.at("max_new_tokens").is_null())
    read("max_new_tokens", rules.settings.max_new_tokens.emplace());
  read("min_new_tokens", rules.settings.min_new_tokens);
  read("do_sample", rules.settings.do_sample);
  read("temperature", rules.settings.temperature);
  read("top_k", rules.settings.top_k);
  read("top_p", rules.settings.top_p);
  read("repetition_penalty", rules.settings.repetition_penalty);
  read("stop_ids", rules.settings.stop_ids);
  for (const auto& [name, length] :
       {std::pair("vocabulary", &rules.vocabulary), std::pair("positions", &rules.positions),
        std::pair("source_positions", &rules.source_positions),
        std::pair("max_length", &rules.max_length), std::pair("min_length", &rules.min_length)}) {
    read(name, *length);
    require(*length >= 0 && *length <= kMaxElements, name, " is ", *length);
  }
  for (const auto& [name, ids] : {std::pair("suppressed", &rules.suppressed),
                                  std::pair("suppressed_first", &rules.suppressed_first),
                                  std::pair("forced_second", &rules.forced_second),
                                  std::pair("forced_last", &rules.forced_last)}) {
    read(name, *ids);
    rules.check(*ids, "id");
  }
  read("start", rules.start);
  for (const auto& choices : rules.start) {
    require(choices.size() == 1 || (!choices.empty() && &choices != rules.start.data()),
            "a decoder cannot start so");
    rules.check(choices, "id");
  }
  require(rules.vocabulary > 0, "the vocabulary is empty");
  rules.check(rules.settings);
  return rules;
} catch (const std::exception& error) {
  fail("its generation settings are not valid: ", error.what());
}

void Rules::check(std::span<const int64_t> ids, const char* what) const {
  for (const int64_t id : ids)
    require(id >= 0 && id < vocabulary, "the ", what, " ", id,
            " is out of range for a vocabulary of ", vocabulary);
}

void Rules::check(const GenerationSettings& given) const {
  const auto is_positive = [](double x) { return x > 0 && std::isfinite(x); };
  require(given.max_new_tokens.value_or(0) >= 0, "max_new_tokens must not be negative");
  require(given.min_new_tokens >= 0, "min_new_tokens must not be negative");
  require(is_positive(given.repetition_penalty), "repetition_penalty must be positive, not ",
          given.repetition_penalty);
  check(given.stop_ids, "stop id");
  if (!given.do_sample) return;
  require(is_positive(given.temperature), "temperature must be positive, not ", given.temperature,
          "; for greedy decoding, turn sampling off");
  require(given.top_k >= 0, "top_k must not be negative");
  require(given.top_p >= 0 && given.top_p <= 1, "top_p must be from 0 to 1, not ", given.top_p);
}

Sampler::Sampler(const Rules& rules, const GenerationSettings& settings, int64_t length,
                 int64_t count)
    : rules_(rules),
      settings_(settings),
      begin_(length),
      end_(length + count),
      random_(settings.seed        ? *settings.seed
              : settings.do_sample ? std::random_device()()
                                   : 0) {}

int64_t Sampler::next(std::span<float> logits, std::span<const int64_t> ids) {
  if (settings_.repetition_penalty != 1) penalise(logits, ids);
  restrict(logits, std::ssize(ids));
  const int64_t best = highest_of(logits);
  require(!std::isnan(logits[best]), "the model's logits have a NaN");
  return settings_.do_sample && std::isfinite(logits[best]) ? draw(logits, logits[best]) : best;
}

/// An id that has come many times is penalised once.
void Sampler::penalise(std::span<float> logits, std::span<const int64_t> ids) {
  const auto penalty = static_cast<float>(settings_.repetition_penalty);
  floats_.clear();
  for (const int64_t id : ids)
    floats_.push_back(logits[id] < 0 ? logits[id] * penalty : logits[id] / penalty);
  for (size_t i = 0; i < ids.size(); ++i) logits[ids[i]] = floats_[i];
}

void Sampler::restrict(std::span<float> logits, int64_t length) const {
  const auto set = [&](const std::vector<int64_t>& ids, float logit) {
    for (const int64_t id : ids) logits[id] = logit;
  };
  const auto force = [&](const std::vector<int64_t>& ids) {
    if (!ids.empty()) std::ranges::fill(logits, kNever);
    set(ids, 0);
  };
  const bool is_short = settings_.min_new_tokens > 0 ? length - begin_ < settings_.min_new_tokens
                                                     : length < rules_.min_length;
  if (is_short) set(settings_.stop_ids, kNever);
  if (length == 1) force(rules_.forced_second);
  if (length == end_ - 1) force(rules_.forced_last);
  set(rules_.suppressed, kNever);
  const bool starts_forced = begin_ == 1 && !rules_.forced_second.empty();
  if (length == begin_ + int64_t{starts_forced}) set(rules_.suppressed_first, kNever);
}

int64_t Sampler::draw(std::span<const float> logits, float best) {
  float least = kNever;
  if (settings_.top_k > 0 && settings_.top_k < std::ssize(logits)) {
    floats_.resize(settings_.top_k);
    std::partial_sort_copy(logits.begin(), logits.end(), floats_.begin(), floats_.end(),
                           std::greater());
    least = floats_.back();
  }
  candidates_.clear();
  double total = 0;
  for (int64_t id = 0; id < std::ssize(logits); ++id) {
    if (logits[id] < least) continue;
    const double weight = std::exp((logits[id] - best) / settings_.temperature);
    if (weight > 0) candidates_.push_back({weight, id});
    total += weight;
  }
  if (settings_.top_p < 1) {
    // Those that could not add up to what is cut off need no sorting.
    const double negligible =
        std::min((1 - settings_.top_p) * total / static_cast<double>(candidates_.size()), 1.0);
    std::erase_if(candidates_, [&](const Candidate& each) { return each.weight < negligible; });
    std::ranges::stable_sort(candidates_, std::greater(), &Candidate::weight);
    const double wanted = settings_.top_p * total;
    size_t kept = 0;
    for (total = 0; kept < candidates_.size() && (kept == 0 || total < wanted); ++kept)
      total += candidates_[kept].weight;
    candidates_.resize(kept);
  }
  // The standard's distributions differ between libraries, and its generators do not.
  double left = total * std::ldexp(static_cast<double>(random_() >> 11U), -53);
  for (const Candidate& each : candidates_) {
    left -= each.weight;
    if (left < 0) return each.id;
  }
  return candidates_.back().id;
}

}  // namespace strop::engine
