#pragma once

#include <memory>

#include "passes/lay_out_weights.h"
#include "passes/passes.h"
#include "passes/quantize.h"
#include "runtime/plan_cache.h"
#include "runtime/program.h"

namespace strop {

/// A captured graph, lowered and optimised, with ATen for whatever is left. Any number of modules
/// and threads can share one.
class Executable {
 public:
  Executable(Graph graph, bool with_passes);
  /// Of a graph that has been through all that already.
  explicit Executable(Graph graph, Fusions fusions = {});

  /// How one module's copy of a program differs from the one that is shared.
  struct Variation {
    std::vector<Quantization> precisions;  ///< For each input.
    bool zeroes_padding = false;
    std::optional<Layouts> layouts;
    bool reads_tables_in_place = false;

    bool operator==(const Variation&) const = default;
  };
  Executable(const Executable& original, const Variation& variation);

  /// The inputs that it does read in fewer bits.
  const std::vector<size_t>& quantized() const { return quantized_; }
  /// Those of which a variation that lays weights out would keep a copy.
  const std::vector<size_t>& to_lay_out() const { return to_lay_out_; }
  /// The embedding tables of which it keeps a quantized copy.
  const std::vector<size_t>& tables() const { return tables_; }
  const Program& program() const { return program_; }
  const Fusions& fusions() const { return fusions_; }
  PlanCache& plans() const { return plans_; }

 private:
  Graph compiled(Graph graph, bool with_passes);
  Graph varied(const Executable& original, const Variation& variation);
  std::vector<size_t> find_tables() const;

  Fusions fusions_;
  std::optional<Graph> lowered_;  // From before the passes, if it has padding that could be zeroed.
  std::vector<size_t> quantized_;
  Program program_;
  std::vector<size_t> to_lay_out_ = inputs_to_lay_out(program_.graph());
  std::vector<size_t> tables_ = find_tables();
  mutable PlanCache plans_;
};

}  // namespace strop
