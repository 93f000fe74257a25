// A layer whose weight is a parameter, or a view of one, gains a packed copy to read in its place.
// Rows looked up in a table become bags of one id, since bags can read tables of bytes.
#include "passes/narrow.h"

#include <set>
#include <unordered_map>

#include "kernels/bags.h"
#include "ops/lookup.h"
#include "passes/builder.h"
#include "passes/match.h"
#include "passes/passes.h"

namespace strop {
namespace {

class Narrower {
 public:
  Narrower(Graph& graph, std::span<const Precision> wanted) : graph_(graph), wanted_(wanted) {
    for (size_t i = 0; i < wanted.size(); ++i) {
      const Input& input = graph.inputs().at(i);
      if (input.is_parameter && wanted[i] != Precision::full) places_[input.value] = i;
    }
  }

  std::vector<size_t> run() {
    for (Node* node : graph_.snapshot()) {
      if (node->op == "linear") linear(*node);
      if (node->op == "bags") bags(*node);
      if (node->op == "gather") gather(*node);
    }
    return {used_.begin(), used_.end()};
  }

 private:
  struct Matrix {
    size_t place;
    int64_t rows;
    int64_t cols;
  };

  std::optional<Matrix> chosen(const Value* value) const {
    const auto found = places_.find(before_views(value));
    if (found == places_.end() || value->rank() != 2 || value->dtype() != DType::f32)
      return std::nullopt;
    return Matrix{found->second, value->sizes()[0].constant().value_or(0),
                  value->sizes()[1].constant().value_or(0)};
  }

  void linear(Node& node) {
    Argument::List packed;
    for (Value* weight : node["weights"].values()) {
      const auto matrix = chosen(weight);
      // A small layer would spend more on converting and padding than it saves.
      if (!matrix || matrix->rows < 32 || matrix->rows > kernels::kMaxNarrowDepth ||
          matrix->cols < 32) {
        packed.emplace_back();
        continue;
      }
      const Precision precision = wanted_[matrix->place];
      Value* words =
          Builder(graph_, &node)
              .add("pack_weight", {{"weight", weight}, {"precision", name_of(precision)}},
                   DType::i32, {kernels::narrow_words(precision, matrix->rows, matrix->cols)});
      packed.emplace_back(Argument::List{words, name_of(precision)});
      used_.insert(matrix->place);
    }
    if (!std::ranges::all_of(packed, &Argument::none)) graph_.set(node, "packed", packed);
  }

  Value* bytes_of(Value* table, const Node& user) {
    const auto matrix = chosen(table);
    if (!matrix || wanted_[matrix->place] != Precision::int8 || matrix->cols < 16 ||
        matrix->rows < 1024)
      return nullptr;
    used_.insert(matrix->place);
    return Builder(graph_, &user)
        .add("pack_table", {{"table", table}}, DType::i32,
             {kernels::ByteTable::words(matrix->rows, matrix->cols)});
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
    graph_.replace(node.result(),
                   b.reshape(b.add("bags", {{"parts", Argument::List{Argument(part)}}}, DType::f32,
                                   {count, sizes[last]}),
                             sizes));
  }

  Graph& graph_;
  std::span<const Precision> wanted_;
  std::unordered_map<const Value*, size_t> places_;
  std::set<size_t> used_;
};

void tidy(Graph& graph) {
  Fusions ignored;
  passes::merge_common_subexpressions(graph, ignored);
  passes::remove_dead_code(graph, ignored);
}

}  // namespace

std::vector<size_t> narrow_weights(Graph& graph, std::span<const Precision> wanted) {
  std::vector<size_t> used = Narrower(graph, wanted).run();
  tidy(graph);
  return used;
}

void widen_weights(Graph& graph) {
  for (Node* node : graph.snapshot()) {
    if (node->op == "linear" && node->find("packed") != nullptr) graph.set(*node, "packed", {});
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
