// The public classes that generate.
#include <algorithm>
#include <atomic>
#include <cstring>

#include "engine/decoder.h"

namespace strop::engine {

/// What is behind a `Conversation`. The cache may lag behind the ids, and catches up when logits
/// are needed, so a failure at any point leaves a state that can go on.
class Sequence {
 public:
  Sequence(std::shared_ptr<const Decoder> decoder, const Tensor* source)
      : decoder_(std::move(decoder)),
        rules_(decoder_->rules),
        inputs_(decoder_->first_inputs(source)) {
    for (const std::vector<int64_t>& choices : rules_.start) {
      if (choices.size() > 1) catch_up();
      ids_.push_back(choices.size() > 1
                         ? std::ranges::max(choices, {}, [&](int64_t id) { return logits_[id]; })
                         : choices[0]);
    }
  }

  const std::vector<int64_t>& ids() const { return ids_; }

  Generated generate(std::span<const int64_t> given, const GenerationSettings& settings,
                     const OnToken& on_token) {
    if (is_busy_.exchange(true))
      throw Error(Error::Kind::input, "the conversation is generating already");
    const std::unique_ptr<std::atomic<bool>, void (*)(std::atomic<bool>*)> turn(
        &is_busy_, [](std::atomic<bool>* flag) { *flag = false; });
    const int64_t count =
        reporting(Error::Kind::input, [&] { return begin_turn(given, settings); });
    Sampler sampler(rules_, settings, std::ssize(ids_), count);
    Generated result{{}, Generated::End::length};
    while (std::ssize(result.ids) < count && result.end == Generated::End::length) {
      const int64_t id = reporting(Error::Kind::input, [&] {
        catch_up();
        scores_ = logits_;
        return sampler.next(scores_, ids_);
      });
      ids_.push_back(id);
      result.ids.push_back(id);
      if (on_token && !on_token(id)) result.end = Generated::End::cancelled;
      if (std::ranges::count(settings.stop_ids, id) > 0) result.end = Generated::End::stop_id;
    }
    return result;
  }

 private:
  /// A long prompt goes through in pieces, which bounds its masks and activations.
  static constexpr int64_t kLongestPiece = 512;

  /// Returns the most ids to generate.
  int64_t begin_turn(std::span<const int64_t> given, const GenerationSettings& settings) {
    const int64_t length = std::ssize(ids_) + std::ssize(given);
    rules_.check(settings);
    require(length > 0, "the prompt is empty");
    require(rules_.positions == 0 || length <= rules_.positions,
            ids_.empty() ? "the prompt has " : "the conversation would have ", length,
            " ids, and the model's length is ", rules_.positions);
    rules_.check(given, "id");
    require(settings.max_new_tokens || length < rules_.max_length, "there are ", length,
            " ids already, and max_length is ", rules_.max_length, "; give max_new_tokens");
    const std::vector copy(given.begin(), given.end());  // They may be this very sequence's.
    ids_.insert(ids_.end(), copy.begin(), copy.end());
    // The last token is never read, so it needs no position.
    const int64_t room = rules_.positions == 0 ? kMaxElements : rules_.positions + 1 - length;
    return std::min(settings.max_new_tokens.value_or(rules_.max_length - length), room);
  }

  void catch_up() {
    while (cached_ < std::ssize(ids_)) {
      const int64_t count = std::min(std::ssize(ids_) - cached_, kLongestPiece);
      View& ids = inputs_[0];
      ids.data = {std::shared_ptr<void>(), reinterpret_cast<std::byte*>(ids_.data() + cached_)};
      ids.layout.sizes[1] = ids.layout.strides[0] = count;
      decoder_->step->run(inputs_, decoder_->pool, results_);
      const View& logits = results_[0];
      require(logits.dtype == strop::DType::f32 && logits.layout.rank() == 1 &&
                  logits.layout.sizes[0] == rules_.vocabulary && logits.layout.is_dense(),
              "the step gives ", logits.dtype, logits.layout.sizes, " for logits");
      const auto* first = reinterpret_cast<const float*>(logits.data.get());
      logits_.assign(first, first + rules_.vocabulary);
      std::swap_ranges(results_.begin() + 1, results_.end(),
                       inputs_.end() - std::ssize(results_) + 1);
      for (View& old : results_) old.data = nullptr;
      cached_ += count;
    }
  }

  std::shared_ptr<const Decoder> decoder_;
  const Rules& rules_;
  std::vector<View> inputs_;
  std::vector<View> results_;
  std::vector<int64_t> ids_;
  int64_t cached_ = 0;
  std::vector<float> logits_;  // After the last id in the cache.
  std::vector<float> scores_;
  std::atomic<bool> is_busy_{false};
};

Conversation::Conversation(std::unique_ptr<Sequence> sequence) : sequence_(std::move(sequence)) {}
Conversation::Conversation(Conversation&&) noexcept = default;
Conversation& Conversation::operator=(Conversation&&) noexcept = default;
Conversation::~Conversation() = default;

Generated Conversation::generate(std::span<const int64_t> ids, const GenerationSettings& settings,
                                 const OnToken& on_token) {
  return sequence_->generate(ids, settings, on_token);
}

const std::vector<int64_t>& Conversation::ids() const { return sequence_->ids(); }

Generator Generator::open(const std::filesystem::path& path, const Options& options) {
  return Generator(
      reporting(Error::Kind::file, [&] { return Decoder::open(store::Reader(path), options); }));
}

const GenerationSettings& Generator::settings() const { return decoder_->rules.settings; }
int64_t Generator::vocabulary_size() const { return decoder_->rules.vocabulary; }
int64_t Generator::max_length() const { return decoder_->rules.positions; }
const std::optional<InputInfo>& Generator::source() const { return decoder_->source; }

Generated Generator::generate(std::span<const int64_t> ids, const GenerationSettings& settings,
                              const OnToken& on_token) const {
  if (!source()) return start().generate(ids, settings, on_token);
  return start(Tensor::view(ids, {1, std::ssize(ids)})).generate({}, settings, on_token);
}

Conversation Generator::start() const {
  return Conversation(
      reporting(Error::Kind::input, [&] { return std::make_unique<Sequence>(decoder_, nullptr); }));
}

Conversation Generator::start(const Tensor& source) const {
  return Conversation(
      reporting(Error::Kind::input, [&] { return std::make_unique<Sequence>(decoder_, &source); }));
}

}  // namespace strop::engine
