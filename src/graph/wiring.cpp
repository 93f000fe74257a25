#include "graph/wiring.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace strop {
namespace {

using Json = nlohmann::json;

constexpr int kLongestChain = 1024;

int64_t count_outputs(const Graph& graph) {
  return std::ranges::count(graph.nodes(), "output", &Node::op);
}

int64_t index_in(const Json& json, int64_t limit) {
  require(json.is_number_unsigned() && json.get<uint64_t>() < static_cast<uint64_t>(limit),
          "its wiring names a value that does not exist");
  return json.get<int64_t>();
}

std::vector<int64_t> indices_in(const Json& json, int64_t limit) {
  std::vector<int64_t> indices;
  for (const Json& item : json.get_ref<const Json::array_t&>())
    indices.push_back(index_in(item, limit));
  return indices;
}

void check_sources(const std::vector<Wiring::Result>& results) {
  std::vector<int> depths(results.size());
  for (bool has_grown = true; has_grown;) {
    has_grown = false;
    for (size_t i = 0; i < results.size(); ++i) {
      for (const int64_t source : results[i].sources) {
        require(results[source].is_differentiable, "a result's source has no gradient");
        if (depths[i] > depths[source]) continue;
        depths[i] = depths[source] + 1;
        require(depths[i] <= kLongestChain, "more than ", kLongestChain,
                " results follow from each other");
        has_grown = true;
      }
    }
  }
}

void check_backward(const Wiring& wiring, const Graph& forward, const Graph& backward) {
  const auto& inputs = backward.inputs();
  const int64_t tangents =
      std::ranges::count(wiring.results, true, &Wiring::Result::is_differentiable);
  require(std::ssize(inputs) == forward.symbol_count() + std::ssize(wiring.saved) + tangents,
          "the backward program does not take what the forward one saves");
  for (int64_t i = 0; i < std::ssize(inputs); ++i) {
    require((inputs[i].value == nullptr) == (i < forward.symbol_count()),
            "the backward program must take the symbols first");
  }
  require(count_outputs(backward) == std::ssize(forward.inputs()),
          "the backward program must give a gradient, or nothing, for each input");
}

}  // namespace

Json to_json(const Wiring& wiring) {
  Json json{{"results", Json::array()}, {"saved", wiring.saved}, {"varied", wiring.varied}};
  for (const Wiring::Result& result : wiring.results) {
    Json& added = json["results"].emplace_back(Json{{"differentiable", result.is_differentiable},
                                                    {"returned", result.is_returned},
                                                    {"sources", result.sources}});
    if (result.written != Wiring::kNowhere) added["written"] = result.written;
    if (result.base == Wiring::kNowhere) continue;
    added["base"] = result.base;
    added["detached"] = result.is_detached;
  }
  return json;
}

Wiring wiring_from_json(const Json& json, const Graph& forward, const Graph& backward) {
  const int64_t inputs = std::ssize(forward.inputs());
  const int64_t places = inputs + count_outputs(forward);
  const auto& results = json.at("results").get_ref<const Json::array_t&>();
  require(inputs + std::ssize(results) <= places, "the forward program must give each result");
  Wiring wiring{.saved = indices_in(json.at("saved"), places),
                .varied = indices_in(json.at("varied"), inputs)};
  for (const Json& result : results) {
    const auto place = [&](const char* key, int64_t limit) {
      return result.contains(key) ? index_in(result[key], limit) : Wiring::kNowhere;
    };
    wiring.results.push_back({.is_differentiable = result.at("differentiable"),
                              .is_returned = result.at("returned"),
                              .written = place("written", inputs),
                              .base = place("base", places),
                              .is_detached = result.value("detached", false),
                              .sources = indices_in(result.at("sources"), std::ssize(results))});
  }
  check_sources(wiring.results);
  check_backward(wiring, forward, backward);
  return wiring;
}

}  // namespace strop
