// What a portable op makes of one stored tensor is computed now, and becomes an input. Operands
// that are read only for their sizes become `omitted` nodes.
#include "passes/omit_originals.h"

#include <algorithm>
#include <deque>
#include <unordered_map>
#include <unordered_set>

#include "ops/op.h"
#include "passes/passes.h"
#include "runtime/evaluator.h"
#include "runtime/program.h"

namespace strop {
namespace {

using ValueSet = std::unordered_set<const Value*>;
using Counterparts = std::unordered_map<const Value*, Value*>;

/// Whether a convolution or a packing op rounds this operand to bfloat16 before it uses it.
bool rounds_first(const Node& node, const Value* value) {
  const Argument* precision = node.find("precision");
  const Argument* operand = node.find(node.op == "pack_weight" ? "weight" : "filters");
  return precision != nullptr && precision->text() == "bf16" && operand != nullptr &&
         operand->value() == value && std::ranges::count(node.inputs(), value) == 1;
}

/// How filters are packed depends on the processor. If all that read them, through any views, round
/// them first, they can still be stored rounded.
void round_filters_early(Graph& graph, Value* parameter) {
  std::vector<Value*> views{parameter};
  bool convolves = false;
  for (size_t i = 0; i < views.size(); ++i) {
    for (const Node* user : views[i]->uses) {
      if (op_of(*user).view == Op::View::logical) {
        views.push_back(user->result());
        continue;
      }
      if (user->is_foreign() || !rounds_first(*user, views[i])) return;
      convolves = convolves || user->op == "conv";
    }
  }
  if (!convolves) return;
  Node& cast = graph.add_node("pack_cast", {}, {{DType::bf16, parameter->sizes()}},
                              parameter->uses[0]->path, &graph.nodes().front());
  graph.replace(parameter, cast.result());
  graph.set(cast, "x", parameter);
  for (Value* view : std::span(views).subspan(1)) view->type.dtype = DType::bf16;
}

/// The values whose elements are needed, if those that are `given` need not be computed.
ValueSet needed_values(const Graph& graph, const ValueSet& given) {
  ValueSet needed;
  const auto is_wanted = [&](const Value* x) { return needed.contains(x) && !given.contains(x); };
  for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
    if (!node->has_effects && std::ranges::none_of(node->results, is_wanted)) continue;
    for (const Value* input : inputs_read(*node)) needed.insert(input);
  }
  return needed;
}

/// Copies the nodes that can be computed from what has been `made` in `to` already.
/// Operands that cannot are those that are read only for their sizes.
void copy_nodes(const Graph& from, Graph& to, Counterparts& made) {
  const auto is_at_hand = [&](const Value* x) { return x->constant || made.contains(x); };
  for (const Node& node : from.nodes()) {
    if (std::ranges::any_of(node.results, is_at_hand)) continue;
    if (!std::ranges::all_of(inputs_read(node), is_at_hand)) {
      require(!node.has_effects, "a result depends on a weight that was to be left out");
      continue;
    }
    Arguments arguments = node.arguments();
    for (auto& entry : arguments) {
      entry.second.for_each<Value*>([&](Value*& x) {
        if (x->constant && !made.contains(x)) made[x] = to.add_constant(x->type, x->constant);
        x = is_at_hand(x) ? made[x] : to.add_node("omitted", {}, {x->type}, node.path).result();
      });
    }
    Node& copy = to.add_node(node.op, std::move(arguments), node.types(), node.path);
    copy.bindings = node.bindings;
    copy.has_effects = node.has_effects;
    copy.reason = node.reason;
    for (size_t i = 0; i < node.results.size(); ++i) {
      copy.results[i]->traced = node.results[i]->traced;
      made[node.results[i]] = copy.results[i];
    }
  }
  Fusions ignored;
  passes::remove_dead_code(to, ignored);
}

/// One program, while it is rewritten.
class Narrowing {
 public:
  explicit Narrowing(const StoredProgram& stored) : stored_(stored), program_(prepared(stored)) {
    ValueSet given;
    for (const Program::Derived& each : program_.derived()) {
      if (each.sources.size() != 1 || !op_of(*each.value->producer).is_portable) continue;
      portable_.emplace(each.value, &each);
      given.insert(each.value);
    }
    needed_ = needed_values(graph(), given);
  }

  /// Adds the names of the tensors of which it needs a portable copy, and the elements themselves.
  void list_needs(std::set<std::string>& copied, std::set<std::string>& read) const {
    for (const auto& [value, derived] : portable_) {
      if (needed_.contains(value)) copied.insert(*name_of_input(derived->sources[0]));
    }
    for (size_t i = 0; i < graph().inputs().size(); ++i) {
      if (name_of_input(i) != nullptr && needed_.contains(graph().inputs()[i].value))
        read.insert(*name_of_input(i));
    }
  }

  /// `store(derived, the name of its source)` gives the name of its copy in the file.
  void rewrite(const std::set<std::string>& originals,
               FunctionRef<std::string(const Program::Derived&, const std::string&)> store) const {
    const auto is_original = [&](size_t input) {
      return name_of_input(input) != nullptr && originals.contains(*name_of_input(input));
    };
    Graph result = graph().blank();
    std::vector<std::variant<size_t, std::string>> sources;
    Counterparts made;
    for (size_t i = 0; i < graph().inputs().size(); ++i) {
      if (is_original(i)) continue;
      const Input& input = graph().inputs()[i];
      made[input.value] = result.add_input(input.name, input.value->type, input.is_parameter);
      sources.push_back((*stored_.sources)[i]);
    }
    // A copy that follows from a stored one is made when the file is loaded.
    ValueSet follows;
    for (const Node& node : graph().nodes()) {
      if (std::ranges::any_of(node.inputs(), [&](const Value* x) { return follows.contains(x); })) {
        follows.insert(node.results.begin(), node.results.end());
        continue;
      }
      const auto found = portable_.find(node.results.empty() ? nullptr : node.result());
      if (found == portable_.end()) continue;
      const auto& [value, derived] = *found;
      if (!needed_.contains(value) || !is_original(derived->sources[0])) continue;
      const std::string name = store(*derived, *name_of_input(derived->sources[0]));
      made[value] = result.add_input(name, value->type, true);
      sources.emplace_back(name);
      follows.insert(value);
    }
    copy_nodes(graph(), result, made);
    *stored_.graph = std::move(result);
    *stored_.sources = std::move(sources);
  }

  const Graph& graph() const { return program_.graph(); }

 private:
  static Program prepared(const StoredProgram& stored) {
    Graph graph = stored.graph->clone();
    for (const Input& input : graph.inputs()) {
      if (input.is_parameter && input.value->dtype() == DType::f32)
        round_filters_early(graph, input.value);
    }
    return Program(std::move(graph), [](const Node&) { return nullptr; });
  }

  /// Null for one of the caller's.
  const std::string* name_of_input(size_t input) const {
    return std::get_if<std::string>(&(*stored_.sources)[input]);
  }

  StoredProgram stored_;
  Program program_;
  std::unordered_map<const Value*, const Program::Derived*> portable_;
  ValueSet needed_;  // If all of those are given.
};

Omission::Copy compute_copy(const Value* value, const Value* source, const Actual& weight,
                            ThreadPool& pool) {
  Evaluator evaluator(&pool);
  evaluator.provide(
      source,
      {{weight.sizes.begin(), weight.sizes.end()}, {weight.strides.begin(), weight.strides.end()}},
      weight.data);
  return {value->dtype(), Argument(value->sizes()).integers(), evaluator.compute(value)};
}

/// Gives its name, which it shares with an equal copy of the same original.
std::string add_copy(Omission& omission, const std::string& original, const Omission::Copy& copy) {
  for (int number = 0;; ++number) {
    const auto& [name, known] =
        *omission.copies.try_emplace(str("strop.narrowed.", original, ".", number), copy).first;
    if (known.dtype == copy.dtype && known.sizes == copy.sizes &&
        std::equal(copy.elements->data(), copy.elements->data() + copy.elements->size(),
                   known.elements->data()))
      return name;
  }
}

}  // namespace

Omission omit_originals(std::span<const StoredProgram> programs,
                        FunctionRef<Actual(const std::string&)> weight_named, ThreadPool& pool) {
  std::deque<Narrowing> narrowings;
  Omission omission;
  std::set<std::string> read;
  for (const StoredProgram& program : programs)
    narrowings.emplace_back(program).list_needs(omission.originals, read);
  for (const std::string& name : read) omission.originals.erase(name);
  if (omission.originals.empty()) return omission;

  std::map<std::pair<std::string, std::string>, std::string> by_recipe;  // And by original.
  for (const Narrowing& each : narrowings) {
    each.rewrite(omission.originals, [&](const Program::Derived& derived, const std::string& of) {
      std::string& name = by_recipe[{of, derived.recipe}];
      if (name.empty() || derived.recipe.empty()) {
        const Value* source = each.graph().inputs()[derived.sources[0]].value;
        name = add_copy(omission, of, compute_copy(derived.value, source, weight_named(of), pool));
      }
      return name;
    });
  }
  return omission;
}

}  // namespace strop
