#pragma once

#include <map>
#include <variant>

#include "graph/wiring.h"
#include "runtime/call_memory.h"
#include "store/reader.h"

namespace strop::engine {

/// What a program's input is: one of the caller's, by number, or a stored tensor, by name.
using Source = std::variant<size_t, std::string>;

struct Interface {
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::string structure;  ///< How Python nests them. Nothing in C++ reads it.
};

/// What an exported file holds besides its weights: programs, each for some sizes of the inputs.
struct Package {
  /// The packages of a file: for inference, and with gradients in each of a module's modes.
  static constexpr const char* kKey = "strop.program";
  static constexpr const char* kTrainKey = "strop.train";
  static constexpr const char* kEvalKey = "strop.eval";
  /// For generation, the first is the decoder's step. These are its encoder and its rules.
  static constexpr const char* kEncoderKey = "strop.encoder";
  static constexpr const char* kGenerationKey = "strop.generation";
  static constexpr int kMaxDepth = 128;
  static constexpr size_t kMaxPrograms = 64;
  using Constants = std::map<std::string, std::shared_ptr<const Memory>>;

  struct Backward {
    Graph graph;
    Wiring wiring;
  };
  struct Part {
    Graph graph;
    std::vector<Source> sources;
    std::optional<Backward> backward;  ///< Every program of a package has one, or none has.
  };
  Interface interface;
  std::vector<Part> programs;

  /// These throw on anything that is not a valid package of pure ops.
  static Package parse(std::string_view text,
                       FunctionRef<std::shared_ptr<const Memory>(const std::string&)> constant);
  /// This also checks that the file has the weights, with the right types.
  static Package read(const store::Reader& file, const std::string& key = kKey);

  /// The text that `parse` reads. Constants too large for it are added to `constants`, under names
  /// that start with `prefix`.
  std::string encode(const std::string& prefix, Constants& constants) const;

  /// Counts the foreign ops of the program that has most of each.
  std::map<std::string, int> torch_ops() const;
};

/// A program as a caller meets it.
class Variant {
 public:
  /// The graph must outlive it.
  Variant(const Graph& graph, std::vector<Source> sources);

  const Graph& graph() const { return *graph_; }
  const std::vector<Source>& sources() const { return sources_; }
  /// The caller's inputs, in the caller's order.
  const std::vector<const Input*>& inputs() const { return inputs_; }
  /// Whether it can take inputs of these types and sizes. If not, `why` is told.
  bool accepts(std::span<const Actual> inputs, std::string* why = nullptr) const;

 private:
  const Graph* graph_;
  std::vector<Source> sources_;
  std::vector<const Input*> inputs_;
  std::vector<const Node*> conditions_;
};

/// The number of the first that accepts the inputs. Otherwise it throws with the reason of the
/// last, which is the most general.
size_t choose(std::span<const Variant> variants, std::span<const Actual> inputs);

}  // namespace strop::engine
