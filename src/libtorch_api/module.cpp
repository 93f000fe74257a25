#include "strop/module.h"

#include <nlohmann/json.hpp>
#include <set>

#include "aten/checkpoint.h"
#include "aten/opened.h"
#include "store/omissions.h"
#include "store/state.h"

namespace strop {
namespace {

using Json = nlohmann::json;
using engine::Package;
using Stored = std::map<std::string, at::Tensor>;

/// Tied names give one tensor.
Stored read_all(const Checkpoint& file) {
  NamedTensors tensors;
  std::vector<std::string> names;
  for (const store::Entry& entry : file.reader().header().entries) {
    names.push_back(entry.name);
    tensors.emplace_back(
        entry.name, at::empty(Checkpoint::sizes_of(entry), at::dtype(Checkpoint::dtype_of(entry))));
  }
  file.verify(names, [](int64_t) {});
  file.read_into(tensors, [](int64_t) {});
  Stored stored(tensors.begin(), tensors.end());
  for (const auto& [alias, owner] : file.reader().header().ties) stored[alias] = stored.at(owner);
  return stored;
}

/// The module that holds what has this dotted name, which is left as the name within it.
torch::nn::Module& owner_of(torch::nn::Module& root, std::string& name) {
  constexpr int kDeepest = 256;
  require(std::ranges::count(name, '.') <= kDeepest, "a name has more than ", kDeepest, " parts");
  torch::nn::Module* owner = &root;
  for (size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.')) {
    const std::string child = name.substr(0, dot);
    name.erase(0, dot + 1);
    const auto children = owner->named_children();
    owner = children.contains(child)
                ? children[child].get()
                : owner->register_module(child, std::make_shared<torch::nn::Module>()).get();
  }
  return *owner;
}

void add_state(torch::nn::Module& root, const Json& keys, const Json& layout,
               const Stored& stored) {
  const std::set<std::string> parameters = layout.at("parameters");
  const auto trainable = layout.value("trainable", std::set<std::string>());
  std::set<const void*> seen;
  for (const std::string key : keys) {
    if (!stored.contains(key)) continue;
    const at::Tensor& tensor = stored.at(key);
    std::string name = key;
    torch::nn::Module& owner = owner_of(root, name);
    if (parameters.contains(key) && seen.insert(tensor.unsafeGetTensorImpl()).second) {
      owner.register_parameter(name, tensor, trainable.contains(key));
    } else {
      owner.register_buffer(name, tensor);
    }
  }
}

bool has_mode(const torch::nn::Module& module, bool is_training) {
  return module.is_training() == is_training &&
         std::ranges::all_of(module.children(),
                             [&](const auto& child) { return has_mode(*child, is_training); });
}

/// A package with its weights.
struct Bound {
  Bound(Package package, const Stored& stored) : opened(std::move(package)) {
    for (const std::string& name : opened.weights()) weights.push_back(stored.at(name));
  }

  Opened opened;
  std::vector<at::Tensor> weights;
};

}  // namespace

struct OpenedModule::Programs {
  Bound inference;
  std::optional<Bound> train;
  std::optional<Bound> eval;
  ModuleCache cache;
};

OpenedModule::OpenedModule(const std::filesystem::path& path) {
  const Checkpoint file(path);
  store::require_originals(file.reader(), "be an OpenedModule, which runs in full precision");
  Package inference = Package::read(file.reader());
  // Quantized weights were only checked as they are in the file, and these may change.
  for (Package::Part& part : inference.programs) dequantize_weights(part.graph);
  const Stored stored = read_all(file);
  programs_ = std::make_unique<Programs>(Bound(std::move(inference), stored));
  auto metadata = file.reader().header().metadata;
  if (metadata.contains(Package::kTrainKey)) {
    programs_->train.emplace(Package::read(file.reader(), Package::kTrainKey), stored);
    programs_->eval.emplace(Package::read(file.reader(), Package::kEvalKey), stored);
  }
  try {
    const Json layout = Json::parse(metadata["strop.layout"]);
    const store::StateNode state = store::decode_state(metadata[store::kStateKey]);
    require(state.module != nullptr, "it is not a module's");
    add_state(*this, state.module->keys, layout, stored);
    Module::train(layout.value("training", false));
  } catch (const std::exception& error) {
    fail(path.string(), ": its state is not valid: ", error.what());
  }
}

OpenedModule::~OpenedModule() = default;

const std::vector<std::string>& OpenedModule::inputs() const {
  return programs_->inference.opened.interface().inputs;
}

const std::vector<std::string>& OpenedModule::outputs() const {
  return programs_->inference.opened.interface().outputs;
}

std::vector<at::Tensor> OpenedModule::forward(std::vector<at::Tensor> tensors) {
  const Bound* bound = &programs_->inference;
  if (programs_->train && programs_->eval) {
    require(has_mode(*this, is_training()),
            "the parts of an opened model cannot be in modes of their own");
    if (at::GradMode::is_enabled()) bound = &*programs_->eval;
    if (is_training()) bound = &*programs_->train;
  }
  std::vector<at::Tensor> results;
  for (const c10::IValue& result : bound->opened.run(tensors, bound->weights, programs_->cache)) {
    results.push_back(result.isTensor()
                          ? result.toTensor()
                          : at::scalar_tensor(result.toScalar(), result.toScalar().type()));
  }
  return results;
}

}  // namespace strop
