// A layer whose weight is a parameter, or a view of one, gains a packed copy to read in its place.
// Rows looked up in a table become bags of one id, since bags can read tables of bytes.
#include "passes/quantize.h"

#include <cmath>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "kernels/bags.h"
#include "ops/native/lookup.h"
#include "passes/builder.h"
#include "passes/match.h"
#include "passes/passes.h"
#include "passes/quantize_convs.h"

namespace strop {
namespace {

/// What becomes a `kernels::Calibration`.
struct Calibration {
  std::vector<float> input_factors;
  std::vector<float> importance;
};

/// A few inputs of a transformer's layer are far larger than the rest. As in SmoothQuant and AWQ,
/// part of that is moved into their weights, which leaves the other inputs more of a byte's range
/// and rounds the weights that matter most more finely. An input that was quiet in calibration may
/// not stay so, and is not taken for much less than the median.
Calibration calibrate(std::vector<float> rms, Precision precision) {
  for (float& each : rms) each = std::isfinite(each) ? std::abs(each) : 0;
  std::vector<float> ranked = rms;
  std::ranges::sort(ranked);
  const float median = std::max({ranked[ranked.size() / 2], ranked.back() / 1e4F, 1e-30F});
  Calibration calibration;
  // The share that is moved. Four bits leave the weights less room for it.
  const float alpha = precision == Precision::int4 ? 0.25F : 0.375F;
  for (const float each : rms) {
    const float size = std::max(each / median, 0.25F);
    const float factor = calibration.input_factors.emplace_back(std::pow(size, -alpha));
    calibration.importance.push_back(size * factor * size * factor);
  }
  return calibration;
}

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
      if (node->op == "grouped_linear") experts(*node);
      if (node->op == "conv") convolution(*node);
      if (node->op == "bags") bags(*node);
      if (node->op == "gather") gather(*node);
    }
    quantize_convs(graph_, int8_convs_, fusions_);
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
      const auto& [precision, attends, input_rms, input_ranges] = wanted_[matrix->place];
      if (attends) projected_.insert(node.results[packed.size()]);
      Builder b(graph_, &node);
      Argument::List entry{pack(b, weight, precision), name_of(precision)};
      if (input_rms && std::ssize(*input_rms) == matrix->rows && precision != Precision::bf16) {
        const Calibration calibration = calibrate(*input_rms, precision);
        Node& packing = *entry[0].value()->producer;
        graph_.set(packing, "input_factors",
                   entry.emplace_back(constant(calibration.input_factors)));
        if (precision == Precision::int4)
          graph_.set(packing, "importance", constant(calibration.importance));
      }
      packed.emplace_back(entry);
      used_.insert(matrix->place);
    }
    if (!std::ranges::all_of(packed, &Argument::none)) graph_.set(node, "packed", packed);
  }

  /// Layers that share their input get the same value, and so stay in one kernel.
  Value* constant(const std::vector<float>& numbers) {
    Value*& value = constants_[numbers];
    if (value == nullptr) value = Builder(graph_).vector(numbers);
    return value;
  }

  void experts(Node& node) {
    Value* weights = operand(&node, "weights");
    const auto found = chosen(weights);
    const int64_t depth = weights->sizes().at(1).constant().value_or(0);
    if (!found || wanted_[found->place].precision == Precision::bf16 || found->rows == 0 ||
        depth < 32 || depth > kernels::kMaxQuantizedDepth || found->cols < 32 * depth)
      return;
    const Precision precision = wanted_[found->place].precision;
    Builder b(graph_, &node);
    graph_.set(node, "packed", Argument::List{pack(b, weights, precision), name_of(precision)});
    used_.insert(found->place);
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
    if (!matrix) return;
    const Quantization& wanted = wanted_[matrix->place];
    if (wanted.precision == Precision::int8 && wanted.input_ranges) {
      const WantedConv conv{&node, *wanted.input_ranges};
      if (!conv.is_possible()) return;
      int8_convs_.push_back(conv);
      used_.insert(matrix->place);
    }
    if (wanted.precision != Precision::bf16 || matrix->rows < 32 * node["groups"].integer() ||
        matrix->cols < 16 || matrix->cols > kernels::kMaxQuantizedDepth)
      return;
    used_.insert(matrix->place);
    graph_.set(node, "precision", "bf16");
    if (matrix->cols == filters->sizes()[1] && node["groups"].integer() == 1 &&
        node["padding"].shape() == Shape{0, 0}) {
      graph_.set(node, "method", "gemm");
    } else if (Value* packed = operand(&node, "packed")) {
      return graph_.set(*packed->producer, "precision", "bf16");
    }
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
    // It is a linear layer's weight too, and a second copy would add error and save nothing.
    if (wanted_[matrix->place].input_rms) return nullptr;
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
  std::map<std::vector<float>, Value*> constants_;
  std::vector<WantedConv> int8_convs_;
  std::set<size_t> used_;
};

void tidy(Graph& graph) {
  Fusions ignored;
  passes::merge_common_subexpressions(graph, ignored);
  passes::remove_dead_code(graph, ignored);
}

}  // namespace

Quantization Quantization::named(const std::string& name, std::vector<float> input_rms,
                                 std::vector<float> input_ranges) {
  if (name == "bf16+attention") return {Precision::bf16, true};
  const auto shared = [](std::vector<float>& numbers) {
    return numbers.empty() ? nullptr
                           : std::make_shared<const std::vector<float>>(std::move(numbers));
  };
  return {precision_named(name), false, shared(input_rms), shared(input_ranges)};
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
    if (node->op == "conv") dequantize_conv(graph, *node);
    if (node->op == "grouped_linear") graph.unset(*node, "packed");
    if (op_of(*node).multiplies()) graph.unset(*node, "precision");
  }
  dequantize_tables(graph);
}

void dequantize_tables(Graph& graph) {
  for (Node* node : graph.snapshot()) {
    if (node->op != "bags") continue;
    Argument::List parts = (*node)["parts"].list();
    for (Argument& part : parts) {
      if (part.get<Value*>() == nullptr && part.list().size() > bag::kPacked &&
          made_by(part[bag::kPacked].value(), "pack_table") != nullptr)
        part = Argument::List(part.list().begin(), part.list().begin() + bag::kPacked);
    }
    graph.set(*node, "parts", parts);
  }
  Fusions ignored;
  passes::remove_dead_code(graph, ignored);
}

}  // namespace strop
