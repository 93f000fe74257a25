#include "engine/package.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>

#include "engine/purity.h"
#include "graph/print.h"
#include "graph/serial.h"
#include "ops/native/checks.h"

namespace strop::engine {
namespace {

using Json = nlohmann::json;

/// A parser's callback would do, but it takes quadratic time on long lists.
void check_depth(std::string_view text) {
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') quoted = !quoted;
    if (quoted) {
      i += static_cast<size_t>(c == '\\');
      continue;
    }
    depth += c == '[' || c == '{' ? 1 : c == ']' || c == '}' ? -1 : 0;
    require(depth <= Package::kMaxDepth, "it is nested more than ", Package::kMaxDepth, " deep");
  }
}

void check_purity(const Graph& graph) {
  for (const Node& node : graph.nodes()) {
    try {
      if (node.is_foreign()) require_pure(node);
    } catch (const strop::Error& error) {
      throw NodeError(node.path, node.op, error.what());
    }
  }
}

int64_t count_returned(const Package::Part& part) {
  if (!part.backward) return std::ranges::count(part.graph.nodes(), "output", &Node::op);
  return std::ranges::count(part.backward->wiring.results, true, &Wiring::Result::is_returned);
}

void check_part(const Package::Part& part, const Interface& interface) {
  require(part.sources.size() == part.graph.inputs().size(), "expected a source for each input");
  std::vector<int> uses(interface.inputs.size());
  for (size_t i = 0; i < part.sources.size(); ++i) {
    const Input& input = part.graph.inputs()[i];
    require(input.value != nullptr, "input '", input.name,
            "' is a number that varies; pass it as a tensor");
    const auto* number = std::get_if<size_t>(&part.sources[i]);
    if (number == nullptr) continue;
    require(*number < uses.size() && !input.is_parameter, "input '", input.name, "' has no source");
    require(!input.value->is_opaque() || input.value->is_ragged(), "input '", input.name,
            "' cannot be passed: ", input.value->type.opaque);
    ++uses[*number];
  }
  require(std::ranges::count(uses, 1) == std::ssize(uses), "a program must take each input once");
  require(count_returned(part) == std::ssize(interface.outputs), "a program must give each output");
  check_purity(part.graph);
  if (!part.backward) return;
  check_purity(part.backward->graph);
  for (const Wiring::Result& result : part.backward->wiring.results) {
    if (result.written == Wiring::kNowhere) continue;
    require(std::holds_alternative<std::string>(part.sources[result.written]),
            "it changes the input '", part.graph.inputs()[result.written].name, "'");
  }
}

void check_weight(const store::Reader& file, const std::string& name, const Value& value) {
  const store::Entry* entry = file.find(name);
  if (entry == nullptr) fail("there is no tensor '", name, "'");
  if (value.is_opaque() && !value.is_ragged()) return;
  require(!value.is_ragged() && entry->type->name == name_of(value.dtype()) &&
              std::ranges::equal(entry->sizes, value.sizes(), {},
                                 [](int64_t size) { return Expr(size); }),
          "'", name, "' is ", entry->type->name, entry->sizes, ", expected ", describe(value.type));
}

}  // namespace

Package Package::parse(std::string_view text,
                       FunctionRef<std::shared_ptr<const Memory>(const std::string&)> constant) {
  check_depth(text);
  try {
    const Json json = Json::parse(text);
    Package package{{json.at("inputs"), json.at("outputs"), json.at("structure")}};
    for (const auto* names : {&package.interface.inputs, &package.interface.outputs})
      require(std::set(names->begin(), names->end()).size() == names->size(), "two of ", *names,
              " have one name");
    const auto& programs = json.at("programs").get_ref<const Json::array_t&>();
    require(!programs.empty() && programs.size() <= kMaxPrograms, "expected 1 to ", kMaxPrograms,
            " programs");
    for (const Json& program : programs) {
      Part& part = package.programs.emplace_back(Part{graph_from_json(program, constant)});
      for (const Json& source : program.at("sources")) {
        require(source.is_string() || source.is_number_unsigned(), "a source is malformed");
        part.sources.push_back(source.is_string() ? Source(source.get<std::string>())
                                                  : Source(source.get<size_t>()));
      }
      require(program.contains("backward") == programs[0].contains("backward"),
              "only some programs have gradients");
      if (program.contains("backward")) {
        Graph backward = graph_from_json(program["backward"], constant);
        Wiring wiring = wiring_from_json(program.at("wiring"), part.graph, backward);
        part.backward = {std::move(backward), std::move(wiring)};
      }
      check_part(part, package.interface);
    }
    return package;
  } catch (const Json::exception& error) {
    fail(error.what());
  }
}

Package Package::read(const store::Reader& file, const std::string& key) {
  const auto text = file.header().metadata.find(key);
  require(text != file.header().metadata.end(), file.path().string(),
          key == kTrainKey || key == kEvalKey
              ? ": it holds no backward program; export it with train=True"
              : ": it holds no program; strop.export writes one, and strop.save does not");
  Constants constants;
  const auto constant = [&](const std::string& name) {
    const store::Entry* entry = file.find(name);
    if (entry == nullptr) fail("there is no tensor '", name, "'");
    std::shared_ptr<const Memory>& memory = constants[entry->name];
    if (!memory) {
      memory = std::make_shared<const Memory>(entry->bytes);
      file.read_part(*entry, 0, {memory->data(), memory->data() + entry->bytes});
    }
    return memory;
  };
  try {
    Package package = parse(text->second, constant);
    for (const auto& [graph, sources, backward] : package.programs) {
      require(backward.has_value() == (key == kTrainKey || key == kEvalKey), "'", key,
              "' is of the wrong kind");
      for (size_t i = 0; i < sources.size(); ++i) {
        if (const auto* name = std::get_if<std::string>(&sources[i]))
          check_weight(file, *name, *graph.inputs()[i].value);
      }
    }
    return package;
  } catch (const OutOfMemory&) {
    throw;
  } catch (const strop::Error& error) {
    fail(file.path().string(), ": its program is not valid: ", error.what());
  }
}

std::string Package::encode(const std::string& prefix, Constants& constants) const {
  const auto put = [&](const std::shared_ptr<const Memory>& memory) {
    for (const auto& [name, known] : constants) {
      if (known->size() == memory->size() &&
          std::memcmp(known->data(), memory->data(), memory->size()) == 0)
        return name;
    }
    return constants.emplace(str(prefix, ".constant.", constants.size()), memory).first->first;
  };
  Json json{{"inputs", interface.inputs},
            {"outputs", interface.outputs},
            {"structure", interface.structure}};
  for (const Part& part : programs) {
    Json& program = json["programs"].emplace_back(to_json(part.graph, put));
    program["sources"] = Json::array();
    for (const Source& source : part.sources)
      std::visit([&](const auto& held) { program["sources"].push_back(held); }, source);
    if (!part.backward) continue;
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the check loses track in this loop.
    const auto& backward = *part.backward;
    program["backward"] = to_json(backward.graph, put);
    program["wiring"] = to_json(backward.wiring);
  }
  return json.dump();
}

std::map<std::string, int> Package::torch_ops() const {
  std::map<std::string, int> most;
  for (const Part& part : programs) {
    std::map<std::string, int> counts;
    for (const Node& node : part.graph.nodes()) {
      if (node.is_foreign()) most[node.op] = std::max(most[node.op], ++counts[node.op]);
    }
  }
  return most;
}

Variant::Variant(const Graph& graph, std::vector<Source> sources)
    : graph_(&graph), sources_(std::move(sources)) {
  for (size_t i = 0; i < sources_.size(); ++i) {
    const auto* number = std::get_if<size_t>(&sources_[i]);
    if (number == nullptr) continue;
    inputs_.resize(std::max(inputs_.size(), *number + 1));
    inputs_[*number] = &graph.inputs().at(i);
  }
  for (const Node& node : graph.nodes()) {
    if (node.op == "check" && !graph.is_late(node["condition"].expr()))
      conditions_.push_back(&node);
  }
}

bool Variant::accepts(std::span<const Actual> inputs, std::string* why) const {
  thread_local std::vector<Number> symbols;
  symbols.assign(graph_->symbol_count(), {});
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const Shape& sizes = inputs_[i]->value->sizes();
    for (size_t d = 0; d < std::min(sizes.size(), inputs[i].sizes.size()); ++d) {
      if (const auto symbol = sizes[d].as_symbol(); symbol && symbols[*symbol].index() == 0)
        symbols[*symbol] = inputs[i].sizes[d];
    }
  }
  const auto refuse = [&](size_t i) {
    if (why == nullptr) return false;
    const Value& value = *inputs_[i]->value;
    *why = str("input '", inputs_[i]->name, "' is ", inputs[i].dtype,
               Dims(inputs[i].sizes.begin(), inputs[i].sizes.end()), ", expected ", value.dtype(),
               value.sizes());
    for (const Expr& size : value.sizes()) {
      const auto symbol = size.as_symbol();
      if (symbol && symbols[*symbol].index() != 0)
        *why += str(", ", size, " = ", as_integer(symbols[*symbol]));
    }
    return false;
  };
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (inputs[i].dtype != inputs_[i]->value->dtype() ||
        std::ssize(inputs[i].sizes) != inputs_[i]->value->rank())
      return refuse(i);
  }
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const auto evaluate = [&](const Expr& size) { return as_integer(size.evaluate(symbols)); };
    if (!std::ranges::equal(inputs_[i]->value->sizes(), inputs[i].sizes, {}, evaluate))
      return refuse(i);
  }
  return std::ranges::all_of(conditions_, [&](const Node* check) {
    const bool holds = as_real((*check)["condition"].expr().evaluate(symbols)) != 0;
    if (!holds && why != nullptr) *why = complaint_of(*check, symbols);
    return holds;
  });
}

size_t choose(std::span<const Variant> variants, std::span<const Actual> inputs) {
  for (size_t i = 0; i < variants.size(); ++i) {
    if (variants[i].accepts(inputs)) return i;
  }
  std::string why;
  variants.back().accepts(inputs, &why);
  fail(why);
}

}  // namespace strop::engine
