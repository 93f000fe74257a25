// A layer whose weight is a parameter, or a view of one, gains a packed copy to read in its place.
// Rows looked up in a table become bags of one id, since bags can read tables of bytes.
#include "passes/quantize.h"

#include <set>
#include <unordered_map>
#include <unordered_set>

#include "kernels/bags.h"
#include "ops/native/lookup.h"
#include "passes/builder.h"
#include "passes/match.h"
#include "passes/passes.h"

namespace strop {
namespace {

class Quantizer {
 public:
  Quantizer(Graph& graph, std::span<const Quantization> wanted, Fusions& fusions)
      : graph_(graph), wanted_(wanted), fusions_(fusions) {
    for (size_t i = 0; i < wanted.size(); ++i) {
      const Input& input = graph.inputs().at(i);
      if (input.is_parameter && wanted[i].precision != Precision::full) places_[input.value] = i;
    }
  }

  std::vector<size_t> run() {
    for (Node* node : graph_.snapshot()) {
      const auto is_projected = [&](const Value* x) { return projected_.contains(x); };
      if (node->op == "linear") {
        linear(*node);
      } else if (node->op == "attention") {
        attention(*node);
      } else if (std::ranges::any_of(node->inputs(), is_projected)) {
        projected_.insert(node->results.begin(), node->results.end());
      }
      if (node->op == "conv") convolution(*node);
      if (node->op == "bags") bags(*node);
      if (node->op == "gather") gather(*node);
    }
    for (const size_t place : used_) ++fusions_[str(name_of(wanted_[place].precision), "_weight")];
    return {used_.begin(), used_.end()};
  }

 private:
  struct Matrix {
    size_t place;
    int64_t rows;
    int64_t cols;
  };

  /// All but the first dimension count as columns.
  std::optional<Matrix> chosen(const Value* value) const {
    const Value* stored = before_views(value);
    if (const Node* cast = made_by(stored, "pack_cast")) stored = before_views(operand(cast, "x"));
    const auto found = places_.find(stored);
    if (found == places_.end() || value->rank() < 2 || !is_real(value->dtype()) ||
        (value->dtype() == DType::bf16 && wanted_[found->second].precision == Precision::bf16))
      return std::nullopt;
    return Matrix{found->second, value->sizes()[0].constant().value_or(0),
                  product(std::span(value->sizes()).subspan(1)).constant().value_or(0)};
  }

  static Value* pack(Builder& b, Value* weight, Precision precision) {
    return b.make("pack_weight", {{"weight", weight}, {"precision", name_of(precision)}});
  }

  void linear(Node& node) {
    Argument::List packed;
    for (Value* weight : node["weights"].values()) {
      const auto matrix = chosen(weight);
      // A small layer would spend more on converting and padding than it saves.
      if (!matrix || matrix->rows < 32 || matrix->rows > kernels::kMaxQuantizedDepth ||
          matrix->cols < 32) {
        packed.emplace_back();
        continue;
      }
      const auto [precision, attends] = wanted_[matrix->place];
      if (attends) projected_.insert(node.results[packed.size()]);
      Builder b(graph_, &node);
      packed.emplace_back(Argument::List{pack(b, weight, precision), name_of(precision)});
      used_.insert(matrix->place);
    }
    if (!std::ranges::all_of(packed, &Argument::none)) graph_.set(node, "packed", packed);
  }

  void attention(Node& node) {
    for (const char* name : {"q", "k", "v"}) {
      const Value* x = operand(&node, name);
      if (!projected_.contains(x) || made_by(before_views(x), "append") != nullptr) return;
    }
    graph_.set(node, "precision", "bf16");
    ++fusions_["bf16_attention"];
  }

  void convolution(Node& node) {
    Value* filters = operand(&node, "filters");
    const auto matrix = chosen(filters);
    if (!matrix || wanted_[matrix->place].precision != Precision::bf16 ||
        matrix->rows < 32 * node["groups"].integer() || matrix->cols < 16 ||
        matrix->cols > kernels::kMaxQuantizedDepth)
      return;
    used_.insert(matrix->place);
    graph_.set(node, "precision", "bf16");
    if (Value* packed = operand(&node, "packed"))
      return graph_.set(*packed->producer, "precision", "bf16");
    Builder b(graph_, &node);
    graph_.set(node, "packed",
               pack(b, b.transpose(b.reshape(filters, {matrix->rows, matrix->cols}), 0, 1),
                    Precision::bf16));
  }

  Value* bytes_of(Value* table, const Node& user) {
    const auto matrix = chosen(table);
    if (!matrix || wanted_[matrix->place].precision != Precision::int8 || matrix->cols < 16 ||
        matrix->rows < 1024)
      return nullptr;
    used_.insert(matrix->place);
    return Builder(graph_, &user).make("pack_table", {{"table", table}});
  }

  void bags(Node& node) {
    Argument::List parts = node["parts"].list();
    for (Argument& part : parts) {
      Value* bytes =
          part.get<Value*>() == nullptr ? bytes_of(part[bag::kTable].value(), node) : nullptr;
      if (bytes == nullptr) continue;
      Argument::List fields = part.list();
      fields.emplace_back(bytes);
      part = fields;
    }
    graph_.set(node, "parts", parts);
  }

  void gather(const Node& node) {
    Value* table = operand(&node, "x");
    const Shape& sizes = node.result()->sizes();
    const int64_t last = std::ssize(sizes) - 1;
    Value* ids = ids_of_rows(node);
    Value* bytes = ids != nullptr ? bytes_of(table, node) : nullptr;
    if (bytes == nullptr) return;
    Builder b(graph_, &node);
    const Expr count = product(std::span(sizes).first(last));
    const Argument::List part{table, b.reshape(ids, {count, 1}), {}, {}, "sum", 0, -1, bytes};
    Value* rows = b.add("bags", {{"parts", Argument::List{Argument(part)}}}, DType::f32,
                        {count, sizes[last]});
    graph_.replace(node.result(), b.reshape(b.cast(rows, table->dtype()), sizes));
  }

  Graph& graph_;
  std::span<const Quantization> wanted_;
  Fusions& fusions_;
  std::unordered_set<const Value*> projected_;  // Made from the results of layers that attend.
  std::unordered_map<const Value*, size_t> places_;
  std::set<size_t> used_;
};

void tidy(Graph& graph) {
  Fusions ignored;
  passes::merge_common_subexpressions(graph, ignored);
  passes::remove_dead_code(graph, ignored);
}

}  // namespace

Quantization Quantization::named(const std::string& name) {
  return name == "bf16+attention" ? Quantization{Precision::bf16, true}
                                  : Quantization{precision_named(name)};
}

std::vector<size_t> quantize_weights(Graph& graph, std::span<const Quantization> wanted,
                                     Fusions& fusions) {
  std::vector<size_t> used = Quantizer(graph, wanted, fusions).run();
  tidy(graph);
  return used;
}

void dequantize_weights(Graph& graph) {
  for (Node* node : graph.snapshot()) {
    if (node->op == "linear" && node->find("packed") != nullptr) graph.set(*node, "packed", {});
    if (node->op == "conv" && made_by(operand(node, "packed"), "pack_weight") != nullptr)
      graph.set(*node, "packed", {});
    if (op_of(*node).multiplies()) graph.unset(*node, "precision");
    if (node->op != "bags") continue;
    Argument::List parts = (*node)["parts"].list();
    for (Argument& part : parts) {
      if (part.get<Value*>() == nullptr && part.list().size() > bag::kPacked)
        part = Argument::List(part.list().begin(), part.list().begin() + bag::kPacked);
    }
    graph.set(*node, "parts", parts);
  }
  Fusions ignored;
  passes::remove_dead_code(graph, ignored);
}

}  // namespace strop
