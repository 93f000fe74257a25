// Turns libtorch's modules, optimizers and values into the nodes of store/state.h, and back.
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>

#include <set>

#include "base/dotted_path.h"
#include "distributed/ranks/files.h"
#include "distributed/ranks/random_state.h"
#include "libtorch_api/frontend.h"
#include "libtorch_api/sharded_state.h"
#include "store/omissions.h"
#include "store/parameter_groups.h"
#include "store/state.h"

namespace strop {
namespace {

using store::StateNode;
using torch::nn::Module;
using torch::optim::Optimizer;
using Kind = StateNode::Kind;

const StateNode* item_of(const StateNode* dict, const std::string& key) {
  return dict != nullptr ? dict->find(key) : nullptr;
}

template <class T>
StateNode node_of(const T* value) {
  return StateNode::of(*value);
}
StateNode node_of(const std::tuple<double, double>* both) {
  return StateNode::container(Kind::tuple,
                              {node_of(&std::get<0>(*both)), node_of(&std::get<1>(*both))});
}

// Each of these says whether the node is of that type.
template <class T>
bool read_value(const StateNode& node, T& value) {
  if (node.get<T>() != nullptr) value = *node.get<T>();
  return node.get<T>() != nullptr;
}
bool read_value(const StateNode& node, double& value) {
  if (const auto* whole = node.get<int64_t>()) value = static_cast<double>(*whole);
  return node.get<int64_t>() != nullptr || read_value<double>(node, value);
}
bool read_value(const StateNode& node, std::tuple<double, double>& both) {
  return node.items.size() == 2 && read_value(node.items[0], std::get<0>(both)) &&
         read_value(node.items[1], std::get<1>(both));
}

/// Optimizers' state is keyed by these names, and otherwise by a parameter's number.
std::map<const void*, std::string> parameter_names_in(const State& state) {
  std::map<const void*, std::string> names;
  for (const auto& [key, value] : state.entries) {
    if (!std::holds_alternative<Module*>(value)) continue;
    for (const auto& [name, parameter] : frontend::outline(*std::get<Module*>(value)).parameters)
      names.emplace(parameter.unsafeGetTensorImpl(), join_paths(key, name));
  }
  return names;
}

class Saving {
 public:
  explicit Saving(const State& state) : names_(parameter_names_in(state)) {}

  StateNode add(const std::string& path, Module* module) {
    const auto record = std::make_shared<store::ModuleRecord>();
    record->path = path;
    for (const auto& [name, tensor] : frontend::outline(*module).state) {
      keep(join_paths(path, name), tensor, tensor);
      record->keys.push_back(name);
    }
    return {.kind = Kind::module, .module = record};
  }

  StateNode add(const std::string& path, Optimizer* optimizer) {
    StateNode states = StateNode::container(Kind::dict);
    StateNode groups = StateNode::container(Kind::list);
    int64_t number = 0;
    frontend::state_names(*optimizer);  // It refuses a kind that is not known.
    for (const auto& [parameters, options] : frontend::groups_of(*optimizer)) {
      StateNode keys = StateNode::container(Kind::list);
      for (const at::Tensor& parameter : parameters) {
        const auto known = names_.find(parameter.unsafeGetTensorImpl());
        keys.items.push_back(known != names_.end() ? node_of(&known->second) : node_of(&number));
        const std::string own = known != names_.end() ? known->second : str(number);
        ++number;
        StateNode fields = StateNode::container(Kind::dict);
        for (const auto& [name, tensor] : frontend::state_of(*optimizer, parameter))
          fields.insert(name, keep(str(path, ".state.", own, ".", name), tensor, parameter));
        if (!fields.items.empty()) states.insert(keys.items.back().value, std::move(fields));
      }
      StateNode& group = groups.items.emplace_back(StateNode::container(Kind::dict));
      for (const auto& [name, option] : options)
        group.insert(name, std::visit([](const auto* x) { return node_of(x); }, option));
      group.insert("params", std::move(keys));
    }
    StateNode whole = StateNode::container(Kind::dict);
    whole.insert("state", std::move(states));
    whole.insert("param_groups", std::move(groups));
    return whole;
  }

  StateNode add(const std::string& path, at::Tensor* x) { return keep(path, *x, *x); }
  StateNode add(const std::string& /*path*/, const int64_t* number) { return node_of(number); }
  StateNode add(const std::string& /*path*/, const double* number) { return node_of(number); }

  NamedTensors tensors;
  Slices slices;

 private:
  StateNode keep(const std::string& name, const at::Tensor& tensor, const at::Tensor& parameter) {
    require(tensor.defined(), "'", name, "' cannot be saved: it is undefined");
    require(!is_gathered(parameter) || tensor.is_same(parameter), "'", name,
            "' is a slice; save an optimizer outside strop::gathered");
    tensors.emplace_back(name, tensor);
    if (const auto part = sharded(parameter); part && tensor.sizes() == parameter.sizes())
      slices[name] = part->slice;
    return StateNode::of(name, Kind::tensor);
  }

  std::map<const void*, std::string> names_;
};

/// Plans a load, and changes nothing until `commit`.
class Loading {
 public:
  Loading(const State& state, const store::Path& path, bool strict, int rank)
      : file_(path), names_(parameter_names_in(state)), is_strict_(strict) {
    store::require_originals(file_.reader(), "be loaded as a checkpoint");
    modules_ = std::ranges::count_if(state.entries, [](const State::Entry& entry) {
      return std::holds_alternative<Module*>(entry.value);
    });
    const auto& metadata = file_.reader().header().metadata;
    if (metadata.contains(store::kStateKey))
      tree_ = store::decode_state(metadata.at(store::kStateKey));
    for (const State::Entry& entry : state.entries)
      std::visit([&](auto* x) { plan(entry.key, item_of(&tree_, entry.key), x); }, entry.value);
    if (resumes_ && metadata.contains(distributed::kRandomKey))
      random_.emplace(metadata.at(distributed::kRandomKey), rank);
    file_.verify({}, [](int64_t) {}, parts_);
  }

  void commit() {
    const c10::NoGradGuard no_gradients;
    if (random_) random_->restore();
    file_.read_into(targets_, [](int64_t) {}, begins_);
    for (const auto& step : steps_) step();
  }

 private:
  void missing(const std::string& key) const { require(!is_strict_, "it has no '", key, "'"); }

  /// `target` has the shape that `parameter` shows.
  void read(const std::string& name, const at::Tensor& target, const at::Tensor& parameter) {
    require(!is_gathered(parameter), "'", name, "' cannot be loaded inside strop::gathered");
    const auto part = sharded(parameter);
    const Slice slice = part ? part->slice : Slice{target.sizes().vec()};
    const Dims found = Checkpoint::sizes_of(file_.entry(name));
    Checkpoint::dtype_of(file_.entry(name));
    require(found == slice.sizes, "'", name, "' has the shape ", found, ", expected ", slice.sizes);
    targets_.emplace_back(name, target);
    begins_.push_back(slice.begin);
    parts_.push_back({name, slice.begin, target.numel()});
  }

  /// A module finds its keys in a file of its own, or under the only module of a dict.
  std::string prefix_for(const StateNode* saved) const {
    if (saved != nullptr && saved->module) return saved->module->path;
    std::vector<std::string> paths;
    for (const StateNode& item : tree_.items) {
      if (item.module && tree_.kind == Kind::dict) paths.push_back(item.module->path);
    }
    require(paths.size() <= 1, "it is ambiguous which of ", paths, " is this module");
    return paths.empty() ? "" : paths[0];
  }

  void plan(const std::string& own_key, const StateNode* saved, Module* module) {
    if (saved == nullptr && modules_ > 1) return missing(own_key);
    const std::string prefix = prefix_for(saved);
    const NamedTensors state = frontend::outline(*module).state;
    std::set<std::string> known;
    std::set<const void*> filled;  // Files often hold only one name of a tied tensor.
    for (const auto& [name, tensor] : state) {
      const std::string& key = *known.insert(join_paths(prefix, name)).first;
      if (file_.reader().find(key) != nullptr && filled.insert(tensor.unsafeGetTensorImpl()).second)
        read(key, tensor, tensor);
    }
    for (const auto& [name, tensor] : state) {
      if (!filled.contains(tensor.unsafeGetTensorImpl())) missing(join_paths(prefix, name));
    }
    for (const store::Entry& entry : file_.reader().header().entries) {
      require(!is_strict_ || !path_covers(prefix, entry.name) || known.contains(entry.name) ||
                  entry.name.starts_with("strop."),
              "it has '", entry.name, "', which the module does not");
    }
  }

  /// Says whether the node is of the right type.
  template <class T>
  bool plan_value(const StateNode& saved, T* place) {
    T value{};
    if (!read_value(saved, value)) return false;
    steps_.emplace_back([place, value] { *place = value; });
    return true;
  }

  void plan_options(const std::string& what, const StateNode& saved,
                    const frontend::ParameterGroup& group, const Optimizer& optimizer) {
    const auto is = [&]<class T>(const char* name, T expected) {
      T value{};
      const StateNode* found = saved.find(name);
      return found != nullptr && read_value(*found, value) && value == expected;
    };
    require(!is("maximize", true), what, " maximizes, which libtorch's optimizers cannot");
    require(!is("decoupled_weight_decay", !frontend::decouples_weight_decay(optimizer)) ||
                is("weight_decay", 0.0),
            what, " decays weights in another way: one is Adam, and the other AdamW");
    for (const auto& [name, option] : group.options) {
      const StateNode* value = saved.find(name);
      if (value != nullptr && !std::visit([&](auto* x) { return plan_value(*value, x); }, option))
        fail(what, " has ", store::encode_state(*value), " as its ", name);
    }
  }

  /// `fields` is null for a parameter that has no state yet.
  void plan_state(const std::string& key, const StateNode* fields, Optimizer* optimizer,
                  const at::Tensor& parameter) {
    const auto names = frontend::state_names(*optimizer);
    NamedTensors state;
    for (size_t i = 0; fields != nullptr && i < fields->items.size(); i += 2) {
      std::string name;
      read_value(fields->items[i], name);
      require(std::ranges::count(names, name) == 1, "'", key, "' has '", name,
              "', which this kind of optimizer does not");
      const StateNode& stored = fields->items.at(i + 1);
      require(stored.kind == Kind::tensor, "the ", name, " of '", key, "' is not a tensor");
      const at::Tensor value = name == "step" ? at::empty({}, at::dtype(at::kDouble))
                                              : parameter.new_empty(parameter.sizes());
      read(std::get<std::string>(stored.value), value, name == "step" ? value : parameter);
      state.emplace_back(name, value);
    }
    steps_.emplace_back([=] { frontend::set_state(*optimizer, parameter, state); });
  }

  store::GroupNames names_in(const std::vector<frontend::ParameterGroup>& groups) const {
    store::GroupNames all;
    for (const frontend::ParameterGroup& group : groups) {
      auto& names = all.emplace_back();
      for (const at::Tensor& parameter : group.parameters) {
        const auto known = names_.find(parameter.unsafeGetTensorImpl());
        names.push_back(known != names_.end() ? std::optional(known->second) : std::nullopt);
      }
    }
    return all;
  }

  static store::GroupNames names_in(const StateNode& groups) {
    store::GroupNames all;
    for (const StateNode& group : groups.items) {
      auto& names = all.emplace_back();
      require(group.find("params") != nullptr, "a parameter group lists no parameters");
      for (const StateNode& key : group.find("params")->items) {
        const auto* name = key.get<std::string>();
        names.push_back(name != nullptr ? std::optional(*name) : std::nullopt);
      }
    }
    return all;
  }

  void plan(const std::string& key, const StateNode* saved, Optimizer* optimizer) {
    const StateNode* stored = item_of(saved, "param_groups");
    if (stored == nullptr) return missing(key);
    resumes_ = true;
    const auto groups = frontend::groups_of(*optimizer);
    std::vector<std::vector<size_t>> positions;
    try {
      positions = store::match_parameter_groups(names_in(*stored), names_in(groups));
    } catch (const Error& error) {
      fail("'", key, "' does not suit its optimizer: ", error.what());
    }
    std::map<StateNode::Scalar, const StateNode*> states;
    const StateNode* all = item_of(saved, "state");
    for (size_t i = 0; all != nullptr && i < all->items.size(); i += 2)
      states[all->items[i].value] = &all->items.at(i + 1);
    for (size_t g = 0; g < groups.size(); ++g) {
      plan_options(str("group ", g, " of '", key, "'"), stored->items[g], groups[g], *optimizer);
      const std::vector<StateNode>& keys = stored->items[g].find("params")->items;
      for (size_t i = 0; i < keys.size(); ++i)
        plan_state(key, states[keys[positions[g][i]].value], optimizer, groups[g].parameters[i]);
    }
  }

  void plan(const std::string& key, const StateNode* /*saved*/, at::Tensor* tensor) {
    const store::Entry* entry = file_.reader().find(key);
    if (entry == nullptr) return missing(key);
    const at::Tensor target =
        tensor->defined()
            ? *tensor
            : at::empty(Checkpoint::sizes_of(*entry), at::dtype(Checkpoint::dtype_of(*entry)));
    read(key, target, target);
    steps_.emplace_back([=] { *tensor = target; });
  }

  template <class Number>
  void plan(const std::string& key, const StateNode* saved, Number* number) {
    if (saved == nullptr) return missing(key);
    require(plan_value(*saved, number), "'", key, "' is not that kind of number");
  }

  Checkpoint file_;
  std::map<const void*, std::string> names_;
  bool is_strict_;
  int64_t modules_ = 0;
  StateNode tree_;
  NamedTensors targets_;
  Dims begins_;
  std::vector<Checkpoint::Part> parts_;
  std::vector<std::function<void()>> steps_;
  bool resumes_ = false;
  std::optional<distributed::RandomState> random_;
};

std::shared_ptr<distributed::Group> group_of(const State& state) {
  std::vector<at::Tensor> tensors;
  for (const auto& [key, value] : state.entries) {
    if (const auto* module = std::get_if<Module*>(&value)) {
      for (const auto& named : frontend::outline(**module).parameters)
        tensors.push_back(named.second);
    } else if (const auto* optimizer = std::get_if<Optimizer*>(&value)) {
      for (const auto& group : frontend::groups_of(**optimizer))
        tensors.insert(tensors.end(), group.parameters.begin(), group.parameters.end());
    } else if (const auto* tensor = std::get_if<at::Tensor*>(&value)) {
      tensors.push_back(**tensor);
    }
  }
  for (const at::Tensor& tensor : tensors) {
    if (const auto part = sharded(tensor)) return part->group;
  }
  return std::make_shared<distributed::Group>();
}

}  // namespace

void save_on(distributed::Group& group, const State& state, const store::Path& path,
             bool with_random_state) {
  Saving saving(state);
  StateNode dict = StateNode::container(Kind::dict);
  group.together("saving a checkpoint", [&] {
    for (const State::Entry& entry : state.entries)
      dict.insert(entry.key,
                  std::visit([&](auto* x) { return saving.add(entry.key, x); }, entry.value));
  });
  const bool is_lone = state.entries.size() == 1 && state.entries[0].key.empty();
  std::map<std::string, std::string> metadata = {
      {store::kStateKey, store::encode_state(is_lone ? dict.items[1] : dict)}};
  if (with_random_state)
    metadata[distributed::kRandomKey] = distributed::describe_random_state(group);
  distributed::save_together(group, path, saving.tensors, saving.slices, metadata, [](int64_t) {});
}

void load_on(distributed::Group& group, const State& state, const store::Path& path, bool strict) {
  const distributed::SharedFile shared(group, path);
  std::unique_ptr<Loading> loading;
  group.together("loading a checkpoint", [&] {
    try {
      loading = std::make_unique<Loading>(state, shared.path(), strict, group.rank());
    } catch (const std::exception& error) {
      const bool is_named = std::string_view(error.what()).starts_with(path.string());
      fail(is_named ? "" : path.string() + ": ", error.what());
    }
  });
  group.together("loading a checkpoint", [&] { loading->commit(); });
}

void save(const State& state, const std::filesystem::path& path) {
  save_on(*group_of(state), state, path, false);
}

void load(const State& state, const std::filesystem::path& path, bool strict) {
  load_on(*group_of(state), state, path, strict);
}

}  // namespace strop
