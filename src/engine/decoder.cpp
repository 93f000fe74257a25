#include "engine/decoder.h"

#include "engine/mapped_file.h"

namespace strop::engine {

Decoder::Decoder(Rules given_rules, std::unique_ptr<const PlainPackage> given_step,
                 std::unique_ptr<const PlainPackage> given_encoder, ThreadPool& pool,
                 std::shared_ptr<const void> owner)
    : owner(std::move(owner)),
      rules(std::move(given_rules)),
      step(std::move(given_step)),
      encoder(std::move(given_encoder)),
      pool(pool) {
  const Interface& names = step->interface();
  const size_t encoded = encoder ? encoder->interface().outputs.size() : 0;
  require(!names.outputs.empty() && names.inputs.size() == encoded + names.outputs.size() &&
              (!encoder || (encoder->interface().inputs.size() == 1 && !rules.start.empty())),
          "its programs do not fit together for generating");
  if (encoder) source = info_of(encoder->interface(), encoder->variants(), 0);
  for (size_t i = 1 + encoded; i < names.inputs.size(); ++i) {
    InputInfo info = info_of(names, step->variants(), i);
    require(info.sizes.size() == 4, "'", info.name, "' is not a KV cache");
    info.sizes[2] = 0;
    empty_cache_.push_back(View::of(Tensor(info.dtype, info.sizes)));
  }
}

std::shared_ptr<const Decoder> Decoder::open(const store::Reader& file, const Options& options) {
  const auto& metadata = file.header().metadata;
  const auto text = metadata.find(Package::kGenerationKey);
  require(text != metadata.end(), file.path().string(),
          ": it cannot generate; export the model with generate=True");
  const auto mapped = std::make_shared<MappedFile>(file, options);
  auto step = mapped->load(file, Package::kKey);
  auto encoder =
      metadata.contains(Package::kEncoderKey) ? mapped->load(file, Package::kEncoderKey) : nullptr;
  try {
    return std::make_shared<const Decoder>(Rules::parse(text->second), std::move(step),
                                           std::move(encoder), mapped->pool(), mapped);
  } catch (const std::exception& error) {
    fail(file.path().string(), ": ", error.what());
  }
}

std::vector<View> Decoder::first_inputs(const Tensor* given) const {
  require((given != nullptr) == source.has_value(),
          source ? "the model has an encoder, which needs a source to start from"
                 : "the model has no encoder, so it takes no source");
  std::vector<View> inputs;
  if (given != nullptr && source) {
    require(given->count() > 0 && given->data() != nullptr, "the source is empty");
    if (given->dtype() == DType::int64 && source->dtype == DType::int64) {
      rules.check(given->values<int64_t>(), "id");
      require(rules.source_positions == 0 || given->count() <= rules.source_positions,
              "the source has ", given->count(), " ids, and the model's length is ",
              rules.source_positions);
    }
    const bool converts = is_real(inner_type(given->dtype())) && is_real(inner_type(source->dtype));
    View view = View::of(converts ? given->to(source->dtype) : *given);
    if (view.layout.rank() + 1 == source->sizes.size()) {
      view.layout.sizes.insert(view.layout.sizes.begin(), 1);
      view.layout = Layout::contiguous(view.layout.sizes);
    }
    encoder->run({&view, 1}, pool, inputs);
  }
  inputs.insert(inputs.begin(), View{nullptr, strop::DType::i64, Layout::contiguous({1, 0})});
  inputs.insert(inputs.end(), empty_cache_.begin(), empty_cache_.end());
  return inputs;
}

}  // namespace strop::engine
