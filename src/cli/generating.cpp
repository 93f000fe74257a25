// The command that generates.
#include <algorithm>
#include <charconv>
#include <chrono>
#include <iostream>

#include "cli/commands.h"

namespace strop::cli {
namespace {

[[noreturn]] void refuse_input(const std::string& why) {
  throw engine::Error(engine::Error::Kind::input, why);
}

/// Takes a list as Python or JSON prints it, too.
std::vector<int64_t> ids_in(std::string_view text) {
  constexpr std::string_view kBetween = ", \t\r\n[]";
  std::vector<int64_t> ids;
  for (size_t at = 0; (at = text.find_first_not_of(kBetween, at)) != std::string_view::npos;) {
    const std::string word(text.substr(at, text.find_first_of(kBetween, at) - at));
    const auto [end, error] =
        std::from_chars(word.data(), word.data() + word.size(), ids.emplace_back());
    if (error != std::errc() || end != word.data() + word.size())
      refuse_input("'" + word.substr(0, 40) +
                   "' is not an id; give the numbers that the model's tokenizer makes");
    at += word.size();
  }
  return ids;
}

engine::GenerationSettings settings_for(const Request& request,
                                        engine::GenerationSettings settings) {
  if (request.max_new_tokens) settings.max_new_tokens = request.max_new_tokens;
  settings.min_new_tokens = request.min_new_tokens.value_or(settings.min_new_tokens);
  const bool asks_to_sample = request.temperature || request.top_k || request.top_p;
  settings.do_sample =
      (settings.do_sample || asks_to_sample) && !request.is_greedy && request.temperature != 0.0;
  settings.temperature = request.temperature.value_or(settings.temperature);
  settings.top_k = request.top_k.value_or(settings.top_k);
  settings.top_p = request.top_p.value_or(settings.top_p);
  settings.repetition_penalty = request.repetition_penalty.value_or(settings.repetition_penalty);
  settings.seed = request.seed;
  if (request.stop_ids) settings.stop_ids = ids_in(*request.stop_ids);
  return settings;
}

engine::Tensor source_in(const std::string& path, const std::string& name) {
  const engine::Tensors tensors = read_inputs(path);
  if (tensors.size() != 1 && !tensors.contains(name))
    refuse_input(path + ": it has no tensor '" + name + "'");
  return tensors.size() == 1 ? tensors.begin()->second : tensors.at(name);
}

std::vector<int64_t> prompt_in(const engine::Tensor& tensor) {
  if (tensor.dtype() != engine::DType::int64 || tensor.sizes().empty() ||
      tensor.sizes().back() != tensor.count())
    refuse_input("the input must be one sequence of int64 ids");
  return {tensor.values<int64_t>().begin(), tensor.values<int64_t>().end()};
}

}  // namespace

Answer generate(const Request& request) {
  using Clock = std::chrono::steady_clock;
  const auto generator = engine::Generator::open(request.file, {request.threads, request.verify});
  const engine::GenerationSettings settings = settings_for(request, generator.settings());
  const auto start = Clock::now();
  std::vector<double> times;
  const auto on_token = [&](int64_t id) {
    times.push_back(std::chrono::duration<double, std::milli>(Clock::now() - start).count());
    return request.as_json || (std::cout << id << '\n').flush().good();
  };
  const auto& source = generator.source();
  const engine::Generated result =
      request.ids ? generator.generate(ids_in(*request.ids), settings, on_token)
      : source
          ? generator.start(source_in(request.input, source->name)).generate({}, settings, on_token)
          : generator.generate(prompt_in(source_in(request.input, "input_ids")), settings,
                               on_token);
  Json json{{"ids", result.ids},
            {"end", result.end == engine::Generated::End::stop_id ? "stop_id" : "length"}};
  if (!times.empty()) json["first_token_ms"] = times[0];
  if (times.size() > 1)
    json["tokens_per_second"] =
        1e3 * static_cast<double>(times.size() - 1) / (times.back() - times[0]);
  return {json, ""};
}

}  // namespace strop::cli
