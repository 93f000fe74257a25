#include "runtime/program.h"

#include <algorithm>
#include <set>

#include "graph/print.h"
#include "graph/verify.h"
#include "ops/op.h"
#include "runtime/evaluator.h"

namespace strop {
namespace {

/// Only for a chain of nodes that each take one tensor, besides constants, and give one.
std::string recipe_of(const Value* value) {
  std::string recipe;
  while (const Node* node = value->producer) {
    const std::vector<Value*> inputs = node->inputs();
    const auto varies = [](const Value* input) { return !input->constant; };
    if (std::ranges::count_if(inputs, varies) != 1 || node->results.size() != 1) return "";
    std::string step = describe_call(*node);
    for (const Value* input : inputs) {
      const std::string own_name = str(input->constant ? "=#" : "=%", input->id);
      if (const size_t at = step.find(own_name); at != std::string::npos)
        step.erase(at, own_name.size());
      if (!input->constant) continue;
      recipe += describe(input->type);
      recipe.append(reinterpret_cast<const char*>(input->constant->data()),
                    input->constant->size());
    }
    value = *std::ranges::find_if(inputs, varies);
    recipe += step + " of ";
  }
  return recipe + describe(value->type);
}

std::vector<Program::Derived> find_derived(const Graph& graph) {
  std::unordered_map<const Value*, std::set<size_t>> sources;
  for (size_t i = 0; i < graph.inputs().size(); ++i) {
    if (graph.inputs()[i].is_parameter) sources[graph.inputs()[i].value] = {i};
  }
  constexpr int kMaxDepth = 32;  // The evaluator recurses.
  std::unordered_map<const Value*, int> depths;
  std::vector<Program::Derived> derived;
  for (const Node& node : graph.nodes()) {
    const auto inputs = node.inputs();
    const auto known = [&](const Value* value) {
      return value->constant || sources.contains(value);
    };
    if (!std::ranges::all_of(inputs, known) || !is_static(node)) continue;
    int depth = 0;
    for (const Value* input : inputs) depth = std::max(depth, depths[input] + 1);
    if (depth > kMaxDepth) continue;
    for (const Value* result : node.results) depths[result] = depth;
    std::set<size_t> all;
    for (const Value* input : inputs) all.insert(sources[input].begin(), sources[input].end());
    for (const Value* result : node.results) sources[result] = all;
    if (node.results.size() == 1 && op_named(node.op).is_kept)
      derived.push_back({node.result(), {all.begin(), all.end()}, recipe_of(node.result())});
  }
  return derived;
}

void refuse_reads_of_omitted(const Graph& graph) {
  const auto is_omitted = [](const Value* value) {
    return value->producer != nullptr && value->producer->op == "omitted";
  };
  for (const Node& node : graph.nodes()) {
    if (std::ranges::any_of(node.inputs(), is_omitted) &&
        std::ranges::any_of(inputs_read(node), is_omitted))
      throw NodeError(node.path, node.op, "it reads a weight that keep_originals=False left out");
  }
}

std::vector<Program::RaggedInput> find_ragged_inputs(const Graph& graph) {
  const auto symbol_of = [](const Input& input) {
    if (input.value == nullptr) return input.number.as_symbol().value_or(-1);
    return input.value->is_ragged() ? input.value->sizes().at(0).as_symbol().value_or(-1) : -1;
  };
  std::set<int> lengths;
  for (const Input& input : graph.inputs()) {
    if (input.value != nullptr && input.value->is_ragged()) lengths.insert(symbol_of(input));
  }
  require(!lengths.contains(-1), "a ragged input's length must be a symbol");
  std::vector<Program::RaggedInput> found;
  for (size_t i = 0; i < graph.inputs().size(); ++i) {
    if (const int symbol = symbol_of(graph.inputs()[i]); lengths.contains(symbol))
      found.push_back({i, symbol});
  }
  return found;
}

}  // namespace

Program::Program(Graph graph, const ForeignOps& foreign) : graph_(std::move(graph)) {
  verify(graph_);
  refuse_reads_of_omitted(graph_);
  derived_ = find_derived(graph_);
  ragged_inputs_ = find_ragged_inputs(graph_);
  std::vector<bool> kept(graph_.value_count());
  std::vector<bool> needed(graph_.value_count());
  for (const Derived& each : derived_) {
    kept[each.value->id] = true;
    if (each.sources.empty())
      packed_constants_.emplace_back(each.value, Evaluator().compute(each.value));
  }
  std::erase_if(derived_, [](const Derived& each) { return each.sources.empty(); });

  for (auto node = graph_.nodes().rbegin(); node != graph_.nodes().rend(); ++node) {
    const auto wanted = [&](const Value* result) { return needed[result->id]; };
    if (!node->has_effects && std::ranges::none_of(node->results, wanted)) continue;
    for (const Value* input : node->inputs()) needed[input->id] = !kept[input->id];
    schedule_.push_back(&*node);
    try {
      if (node->is_foreign()) {
        require(foreign != nullptr, "it needs libtorch");
        foreign_[&*node] = foreign(*node);
      } else if (node->op != "output") {
        op_named(node->op).schema.check(node->arguments());
      }
    } catch (const Error& error) {
      throw NodeError(node->path, node->op, error.what());
    }
  }
  std::ranges::reverse(schedule_);
  loose_ = LooseLengths(graph_, schedule_);
}

}  // namespace strop
