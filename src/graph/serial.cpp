#include "graph/serial.h"

#include <array>
#include <charconv>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "graph/verify.h"

namespace strop {
namespace {

using Json = nlohmann::json;

constexpr int64_t kLargestInline = 16 << 10;
constexpr int kMaxSymbols = 1 << 16;
constexpr std::array kSources{"number", "size", "stride", "offset"};
constexpr std::string_view kDigits = "0123456789abcdef";

/// As text, which keeps infinities and NaN.
Json real_json(double real) {
  std::array<char, 32> text{};
  return {{"real", std::string(text.data(), std::to_chars(text.begin(), text.end(), real).ptr)}};
}

Json expr_json(const Expr& expr) {
  if (const auto constant = expr.constant()) return *constant;
  if (const auto symbol = expr.as_symbol()) return {{"symbol", *symbol}};
  if (expr.op().empty()) return real_json(as_real(expr.evaluate({})));
  Json call = Json::array({expr.op()});
  for (const Expr& operand : expr.operands()) call.push_back(expr_json(operand));
  return call;
}

Json shape_json(const Shape& shape) {
  Json list = Json::array();
  for (const Expr& size : shape) list.push_back(expr_json(size));
  return list;
}

class Writer {
 public:
  explicit Writer(bool is_captured) : is_captured_(is_captured) {}

  /// Gives the value its number.
  Json define(const Value* value, bool with_strides) {
    numbers_.emplace(value, numbers_.size());
    const bool is_opaque = value->is_opaque() && !value->is_ragged();
    Json type =
        is_opaque ? Json{{"opaque", value->type.opaque}}
                  : Json{{"dtype", name_of(value->dtype())}, {"sizes", shape_json(value->sizes())}};
    if (value->is_ragged()) type["ragged"] = true;
    if (const auto& placed = value->traced; placed && is_captured_)
      type["at"] =
          Json::array({placed->storage, shape_json(placed->strides), expr_json(placed->offset)});
    else if (with_strides && placed && !value->is_opaque())
      type["strides"] = shape_json(value->traced->strides);
    return type;
  }

  bool knows(const Value* value) const { return numbers_.contains(value); }

  Json argument(const Argument& given) const {
    if (given.none()) return nullptr;
    if (const auto* flag = given.get<bool>()) return *flag;
    if (const auto* real = given.get<double>()) return real_json(*real);
    if (const auto* text = given.get<std::string>()) return *text;
    if (const auto* value = given.get<Value*>()) return {{"value", numbers_.at(*value)}};
    if (const auto* expr = given.get<Expr>())
      return expr->constant() ? expr_json(*expr) : Json{{"expr", expr_json(*expr)}};
    Json list = Json::array();
    for (const Argument& item : given.list()) list.push_back(argument(item));
    return list;
  }

  Json node(const Node& node) {
    Json json{{"op", node.op},
              {"path", node.path},
              {"arguments", Json::array()},
              {"results", Json::array()}};
    for (const auto& [name, given] : node.arguments())
      json["arguments"].push_back(Json::array({name, argument(given)}));
    for (const Value* result : node.results)
      json["results"].push_back(define(result, node.is_foreign()));
    for (const Binding& binding : node.bindings)
      json["bindings"].push_back({binding.symbol, binding.result,
                                  kSources[static_cast<size_t>(binding.source)], binding.dim});
    if (node.has_effects) json["effects"] = true;
    if (node.is_foreign()) json["reason"] = node.reason;
    if (is_captured_ && node.returns_list) json["list"] = true;
    return json;
  }

 private:
  bool is_captured_;
  std::unordered_map<const Value*, size_t> numbers_;
};

const Json::array_t& items(const Json& json) { return json.get_ref<const Json::array_t&>(); }

int64_t integer_in(const Json& json) {
  require(json.is_number_integer(), "expected an integer, found ", json.type_name());
  return json.get<int64_t>();
}

int index_in(const Json& json, int64_t limit, const char* what) {
  const int64_t index = integer_in(json);
  require(index >= 0 && index < limit, "there is no ", what, " ", index);
  return static_cast<int>(index);
}

double real_in(const Json& json) {
  const auto& text = json.get_ref<const std::string&>();
  double real = 0;
  require(std::from_chars(text.data(), text.data() + text.size(), real).ec == std::errc(),
          "a number is malformed");
  return real;
}

class Reader {
 public:
  Reader(const Json& json, bool is_captured) : is_captured_(is_captured) {
    for (const Json& example : items(json.at("symbols"))) {
      require(graph.symbol_count() < kMaxSymbols, "it has more than ", kMaxSymbols, " symbols");
      graph.add_symbol(integer_in(example));
    }
    for (int i = index_in(json.at("late_symbols"), kMaxSymbols, "room for late symbol"); i > 0; --i)
      graph.add_late_symbol();
    for (const Json& input : items(json.at("inputs"))) {
      if (input.contains("number")) {
        graph.add_number_input(input.at("name"), expr(input["number"]));
        continue;
      }
      define(graph.add_input(input.at("name"), type(input), input.value("parameter", false)),
             input);
    }
  }

  void add_constant(const Json& json,
                    FunctionRef<std::shared_ptr<const Memory>(const std::string&)> get) {
    const Type declared = type(json);
    const auto memory = json.contains("stored") ? get(json["stored"]) : from_hex(json.at("hex"));
    require(declared.opaque.empty() &&
                product(declared.sizes) * size_of(declared.dtype) == memory->size(),
            "a constant's bytes do not match its type");
    define(graph.add_constant(declared, memory), json);
  }

  void add_node(const Json& json) {
    Arguments arguments;
    for (const Json& pair : items(json.at("arguments")))
      arguments.emplace_back(pair.at(0), argument(pair.at(1)));
    const auto& results = items(json.at("results"));
    std::vector<Type> types;
    types.reserve(results.size());
    for (const Json& result : results) types.push_back(type(result));
    Node& node = graph.add_node(json.at("op"), std::move(arguments), types, json.at("path"));
    for (size_t i = 0; i < results.size(); ++i) define(node.results[i], results[i]);
    for (const Json& binding : json.value("bindings", Json::array())) {
      const auto* source = std::ranges::find(kSources, binding.at(2).get<std::string>());
      require(source != kSources.end(), "a binding has no source");
      node.bindings.push_back(
          {index_in(binding.at(0), graph.symbol_count(), "symbol"),
           static_cast<size_t>(index_in(binding.at(1), std::ssize(results), "result")),
           static_cast<Binding::Source>(source - kSources.begin()), integer_in(binding.at(3))});
    }
    node.has_effects = node.has_effects || json.value("effects", false);
    node.reason = json.value("reason", "");
    node.returns_list = is_captured_ && json.contains("list");
  }

  Graph graph;

 private:
  static std::shared_ptr<const Memory> from_hex(const std::string& text) {
    auto memory = std::make_shared<const Memory>(std::ssize(text) / 2);
    for (int64_t i = 0; i < memory->size(); ++i) {
      const char* pair = text.data() + 2 * i;
      require(
          std::from_chars(pair, pair + 2, reinterpret_cast<uint8_t&>(memory->data()[i]), 16).ptr ==
              pair + 2,
          "a constant is malformed");
    }
    return memory;
  }

  Expr expr(const Json& json) const {
    if (json.is_object()) {
      return json.contains("real")
                 ? Expr::real(real_in(json["real"]))
                 : Expr::symbol(index_in(json.at("symbol"), graph.symbol_count(), "symbol"));
    }
    if (!json.is_array()) return integer_in(json);
    std::vector<Expr> operands;
    for (size_t i = 1; i < json.size(); ++i) operands.push_back(expr(json[i]));
    return Expr::apply(json.at(0).get<std::string>(), std::move(operands));
  }

  Shape shape(const Json& json) const {
    Shape sizes;
    for (const Json& size : items(json)) sizes.push_back(expr(size));
    require(sizes.size() <= kMaxRank, "a tensor has more than ", kMaxRank, " dimensions");
    return sizes;
  }

  Type type(const Json& json) const {
    if (json.contains("opaque"))
      return {.opaque = json["opaque"].get<std::string>().empty() ? "opaque" : json["opaque"]};
    const auto dtype = dtype_named(json.at("dtype").get<std::string>());
    if (!dtype) fail("there is no dtype ", json["dtype"].get<std::string>());
    return json.value("ragged", false) ? Type::ragged(*dtype, shape(json.at("sizes")))
                                       : Type{*dtype, shape(json.at("sizes"))};
  }

  void define(Value* value, const Json& json) {
    if (is_captured_ && json.contains("at")) {
      const Json& at = json["at"];
      value->traced = Placement{at.at(0).get<int>(), {}, expr(at.at(2))};
      for (const Json& stride : items(at.at(1))) value->traced->strides.push_back(expr(stride));
    } else if (json.contains("strides")) {
      value->traced = Placement{value->id, shape(json["strides"]), 0};
      require(std::ssize(value->traced->strides) == value->rank(),
              "expected a stride for each size");
    }
    values_.push_back(value);
  }

  Argument argument(const Json& json) const {
    if (json.is_null()) return {};
    if (json.is_boolean()) return json.get<bool>();
    if (json.is_string()) return json.get<std::string>();
    if (json.is_array()) {
      Argument::List list;
      for (const Json& item : json) list.push_back(argument(item));
      return list;
    }
    if (!json.is_object()) return integer_in(json);
    if (json.contains("real")) return real_in(json["real"]);
    if (json.contains("expr")) return expr(json["expr"]);
    return values_[index_in(json.at("value"), std::ssize(values_), "value")];
  }

  bool is_captured_;
  std::vector<Value*> values_;
};

Json write_graph(const Graph& graph, bool is_captured,
                 FunctionRef<std::string(const std::shared_ptr<const Memory>&)> put) {
  Json json{{"symbols", Json::array()},
            {"inputs", Json::array()},
            {"constants", Json::array()},
            {"nodes", Json::array()}};
  for (int i = 0; i < graph.symbol_count() && !graph.is_late(Expr::symbol(i)); ++i)
    json["symbols"].push_back(as_integer(graph.example(Expr::symbol(i))));
  json["late_symbols"] = graph.symbol_count() - std::ssize(json["symbols"]);
  Writer writer(is_captured);
  for (const Input& input : graph.inputs()) {
    Json& added = json["inputs"].emplace_back(input.value != nullptr
                                                  ? writer.define(input.value, false)
                                                  : Json{{"number", expr_json(input.number)}});
    added["name"] = input.name;
    if (input.is_parameter) added["parameter"] = true;
  }
  for (const Node& node : graph.nodes()) {
    for (const Value* input : node.inputs()) {
      if (writer.knows(input) || !input->constant) continue;
      Json& added = json["constants"].emplace_back(writer.define(input, false));
      if (!is_captured && input->constant->size() > kLargestInline) {
        added["stored"] = put(input->constant);
        continue;
      }
      std::string hex;
      for (const std::byte byte : std::span(input->constant->data(), input->constant->size()))
        hex += {kDigits[std::to_integer<size_t>(byte) / 16],
                kDigits[std::to_integer<size_t>(byte) % 16]};
      added["hex"] = hex;
    }
  }
  for (const Node& node : graph.nodes()) json["nodes"].push_back(writer.node(node));
  return json;
}

Graph read_graph(const Json& json, bool is_captured,
                 FunctionRef<std::shared_ptr<const Memory>(const std::string&)> get) {
  Reader reader(json, is_captured);
  for (const Json& constant : items(json.at("constants"))) reader.add_constant(constant, get);
  for (const Json& node : items(json.at("nodes"))) reader.add_node(node);
  return std::move(reader.graph);
}

}  // namespace

Json to_json(const Graph& graph,
             FunctionRef<std::string(const std::shared_ptr<const Memory>&)> put) {
  return write_graph(graph, false, put);
}

Graph graph_from_json(const Json& json,
                      FunctionRef<std::shared_ptr<const Memory>(const std::string&)> get) {
  Graph graph = read_graph(json, false, get);
  verify(graph);
  return graph;
}

std::string captured_to_bytes(const Graph& graph) {
  return write_graph(graph, true, [](const auto&) { return std::string(); }).dump();
}

Graph captured_from_bytes(std::string_view bytes) {
  return read_graph(Json::parse(bytes), true, [](const auto&) -> std::shared_ptr<const Memory> {
    fail("a captured graph holds its constants");
  });
}

}  // namespace strop
