#include "graph/print.h"

#include <iomanip>

namespace strop {
namespace {

void print(std::ostream& out, const Argument& argument) {
  if (argument.none()) out << "none";
  if (const auto* flag = argument.get<bool>()) out << std::boolalpha << *flag;
  if (const auto* expr = argument.get<Expr>()) out << *expr;
  if (const auto* real = argument.get<double>()) out << Expr::real(*real);
  if (const auto* text = argument.get<std::string>()) out << std::quoted(*text);
  if (const auto* value = argument.get<Value*>())
    out << ((*value)->constant ? "#" : "%") << (*value)->id;
  if (const auto* list = argument.get<Argument::List>()) {
    out << '[';
    for (const Argument& item : *list) {
      if (&item != list->data()) out << ", ";
      print(out, item);
    }
    out << ']';
  }
}

}  // namespace

std::string describe(const Type& type) {
  if (type.is_ragged) return str(type.dtype, "[ragged]");
  return type.opaque.empty() ? str(type.dtype, type.sizes) : str("<", type.opaque, ">");
}

std::string describe_call(const Node& node) {
  std::ostringstream out;
  out << node.op << '(';
  const char* separator = "";
  for (const auto& [name, argument] : node.arguments()) {
    out << std::exchange(separator, ", ") << name << '=';
    print(out, argument);
  }
  out << ')';
  separator = " -> ";
  for (const Value* result : node.results)
    out << std::exchange(separator, ", ") << describe(result->type);
  return std::move(out).str();
}

std::string describe(const Graph& graph) {
  std::ostringstream out;
  for (const Input& input : graph.inputs()) {
    if (input.value == nullptr) {
      out << input.number << " = input " << input.name << '\n';
      continue;
    }
    out << '%' << input.value->id << (input.is_parameter ? " = parameter " : " = input ")
        << input.name << " -> " << describe(input.value->type) << '\n';
  }
  for (const Node& node : graph.nodes()) {
    for (const Value* result : node.results) {
      out << '%' << result->id << (result == node.results.back() ? " = " : ", ");
    }
    out << describe_call(node) << (node.path.empty() ? "" : "  @ ") << node.path << '\n';
  }
  return std::move(out).str();
}

}  // namespace strop
