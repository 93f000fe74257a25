#include "strop/job.h"

#include <ATen/Parallel.h>

#include <cmath>
#include <mutex>

#include "distributed/launch.h"
#include "distributed/replicated/replicas.h"
#include "distributed/sharded/shards.h"
#include "libtorch_api/frontend.h"
#include "libtorch_api/sharded_state.h"

namespace strop {
namespace {

using distributed::Group;

/// A model that has been set up. It is listed for as long as it lives.
struct Model {
  std::shared_ptr<Group> group;
  std::shared_ptr<distributed::DataParallel> parallel;  // One rank has nothing to exchange.
  distributed::Shards* shards = nullptr;
  std::vector<distributed::Unit> units;
  std::map<const void*, int> numbers;  // Of the units' modules, and of the parameters.
};

std::string current_folder() noexcept {
  std::error_code error;
  const std::filesystem::path folder = std::filesystem::current_path(error);
  return error ? "." : folder.string();
}

/// A program's command and its arguments name files from here, wherever it has gone since.
const std::string kFirstFolder = current_folder();

std::mutex listing;
std::vector<std::weak_ptr<Model>> models;

/// The model that has this unit or parameter, and its number there.
std::pair<std::shared_ptr<Model>, int> find(const void* part) {
  const std::scoped_lock lock(listing);
  for (const auto& each : models) {
    const auto model = each.lock();
    if (model && model->numbers.contains(part)) return {model, model->numbers.at(part)};
  }
  return {};
}

std::shared_ptr<Model> set_up(const std::shared_ptr<Group>& group, torch::nn::Module& root,
                              const ShardOptions* sharding) {
  if (sharding != nullptr && sharding->device_mesh)
    group->set_mesh(sharding->device_mesh->first, sharding->device_mesh->second);
  const frontend::Outline outline = frontend::outline(root);
  const auto model = std::make_shared<Model>(group);
  std::vector<distributed::Parameter> parameters;
  for (const auto& [name, tensor] : outline.parameters) {
    require(!find(tensor.unsafeGetTensorImpl()).first, "'", name, "' has already been set up");
    require(tensor.is_cpu(), "'", name, "' is on ", tensor.device(), ", expected the CPU");
    const c10::ScalarType own = tensor.scalar_type();
    model->numbers[tensor.unsafeGetTensorImpl()] = std::ssize(parameters);
    parameters.push_back(
        {name, tensor,
         sharding != nullptr && own == at::kFloat ? sharding->compute_dtype.value_or(own) : own});
  }
  std::vector<int> chosen;
  for (int i = 0; sharding != nullptr && sharding->units && i < std::ssize(outline.modules); ++i) {
    if (sharding->units(*outline.modules[i])) chosen.push_back(i);
  }
  model->units = distributed::divide(outline.tree, chosen);
  for (int i = 0; i < std::ssize(model->units); ++i)
    model->numbers[outline.modules[model->units[i].module]] = i;

  if (sharding != nullptr && (group->size() > 1 || sharding->compute_dtype)) {
    const auto shards = std::make_shared<distributed::Shards>(group, parameters, model->units,
                                                              at::kCPU, sharding->keep_gathered);
    for (int i = 0; i < std::ssize(parameters); ++i) shards->fill(i, parameters[i].tensor);
    shards->adopt();
    model->parallel = shards;
    model->shards = shards.get();
  } else if (group->size() > 1) {
    model->parallel = std::make_shared<distributed::Replicas>(group, parameters);
    model->parallel->enter(0);
  }
  for (const auto& [name, buffer] : outline.buffers) {
    // The further names of a tied parameter are buffers.
    if (!model->numbers.contains(buffer.unsafeGetTensorImpl()))
      group->broadcast(str("setting up '", name, "'"), buffer);
  }
  const std::scoped_lock lock(listing);
  std::erase_if(models, [](const auto& each) { return each.expired(); });
  models.push_back(model);
  return model;
}

}  // namespace

std::optional<Sharded> sharded(const at::Tensor& parameter) {
  const auto [model, number] = find(parameter.unsafeGetTensorImpl());
  if (!model || model->shards == nullptr) return std::nullopt;
  const distributed::Member& member = model->shards->member(number);
  if (!member.shows_slice()) return std::nullopt;
  return Sharded{{member.sizes(), member.own().begin}, model->group};
}

bool is_gathered(const at::Tensor& parameter) {
  const auto [model, number] = find(parameter.unsafeGetTensorImpl());
  return model && model->shards != nullptr && !model->shards->member(number).shows_slice();
}

Guard shard(torch::nn::Module& model, const ShardOptions& options, double timeout_s) {
  return set_up(Group::of_launch(timeout_s), model, &options);
}

std::vector<std::tuple<std::string, std::string, std::string>> parameter_names(
    const torch::nn::Module& unit) {
  const auto [model, number] = find(&unit);
  require(model != nullptr, "this module is not a unit of a sharded model");
  return model->units[number].names;
}

Guard gathered(const torch::nn::Module& module) {
  std::vector<Guard> pins;
  for (const auto& [name, parameter] : frontend::outline(module).parameters) {
    const auto found = find(parameter.unsafeGetTensorImpl());
    if (!found.first || found.first->shards == nullptr) continue;
    found.first->shards->pin({found.second}, "strop::gathered");
    pins.emplace_back(nullptr, [found](void*) {
      found.first->shards->unpin({found.second}, "", distributed::Shards::Keep::nothing);
    });
  }
  return std::make_shared<std::vector<Guard>>(std::move(pins));
}

Scope::Scope(const torch::nn::Module& unit) {
  const auto [model, number] = find(&unit);
  if (!model || !model->parallel) return;
  if (number == 0) model->parallel->share_buffers();
  model->parallel->enter(number);
  model_ = model;
  unit_ = number;
}

Scope::~Scope() {
  try {
    if (model_) static_cast<Model*>(model_.get())->parallel->leave(unit_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next exchange throws it.
  }
}

at::Tensor Scope::result(const at::Tensor& tensor) const {
  const auto* model = static_cast<const Model*>(model_.get());
  if (model == nullptr || !tensor.defined()) return tensor;
  const bool is_view = model->shards != nullptr && model->shards->is_gathered(tensor);
  at::Tensor kept = is_view ? tensor.clone() : tensor;
  model->parallel->watch(kept);
  return kept;
}

struct Job::Rank {
  JobOptions options;
  std::unique_ptr<distributed::LocalRanks> launched;
  std::shared_ptr<Group> joined;
  std::vector<std::shared_ptr<Model>> models;

  const std::shared_ptr<Group>& group() const {
    require(joined != nullptr, "call launch() first, to start the ", options.devices, " ranks");
    return joined;
  }
};

Job::Job(JobOptions options) : rank_(std::make_unique<Rank>(std::move(options))) {
  const JobOptions& given = rank_->options;
  require(given.num_nodes > 0, "num_nodes must be positive, not ", given.num_nodes);
  const int ranks = given.devices * given.num_nodes;
  require(ranks > 0 && (ranks == 1 || given.strategy != Strategy::single),
          "this strategy cannot run on ", ranks, " devices");
  require(!given.sharding.device_mesh || given.strategy == Strategy::shard,
          "device_mesh is for Strategy::shard");
  if (given.strategy == Strategy::single) {
    rank_->joined = std::make_shared<Group>();
  } else if (distributed::is_launched() || ranks == 1) {
    rank_->joined = Group::of_launch(given.timeout_s);
    const auto said = [](int count) { return count > 1 ? count : 0; };
    const std::string warning =
        distributed::launch_mismatch(world_size(), said(given.devices), said(given.num_nodes));
    if (!warning.empty() && local_rank() == 0) std::cerr << "strop: " + warning + '\n';
  }
}

Job::~Job() {
  if (!rank_->launched) return;
  if (rank_->joined) rank_->joined->close();
  const bool has_failed = std::uncaught_exceptions() > 0;
  const std::string failure = rank_->launched->wait(has_failed);
  if (failure.empty()) return;
  std::cout.flush();
  std::cerr << "strop: " << failure << '\n';
  if (!has_failed) std::_Exit(1);
}

void Job::launch() {
  if (rank_->joined) return;
  rank_->launched = std::make_unique<distributed::LocalRanks>(
      rank_->options.devices, kFirstFolder, rank_->options.timeout_s, rank_->options.num_nodes);
  if (rank_->launched->threads() > 0) at::set_num_threads(rank_->launched->threads());
  rank_->joined = Group::of_launch(rank_->options.timeout_s);
}

int Job::global_rank() const { return rank_->joined ? rank_->joined->rank() : 0; }

int Job::local_rank() const {
  const bool is_told = world_size() > 1 && !distributed::variable("LOCAL_RANK").empty();
  return is_told ? distributed::number_in("LOCAL_RANK") : global_rank();
}

int Job::world_size() const {
  return rank_->joined ? rank_->joined->size() : rank_->options.devices * rank_->options.num_nodes;
}

void Job::setup(torch::nn::Module& model) {
  const bool splits = rank_->options.strategy == Strategy::shard;
  rank_->models.push_back(
      set_up(rank_->group(), model, splits ? &rank_->options.sharding : nullptr));
  const Model* own = rank_->models.back().get();
  if (!rank_->options.broadcast_buffers || !own->parallel) return;
  own->parallel->buffers = [own, &model] {
    std::vector<at::Tensor> buffers;
    for (const auto& [name, buffer] : frontend::outline(model).buffers) {
      if (!own->numbers.contains(buffer.unsafeGetTensorImpl())) buffers.push_back(buffer);
    }
    return buffers;
  };
}

void Job::seed_everything(uint64_t seed) { frontend::seed(seed); }

Guard Job::autocast() const {
  return rank_->options.bf16_mixed ? frontend::bf16_autocast() : nullptr;
}

void Job::backward(const at::Tensor& loss) const {
  for (const auto& model : rank_->models) {
    if (model->shards != nullptr) model->shards->watch_loss(loss);
  }
  loss.backward();
}

Guard Job::no_backward_sync(const torch::nn::Module& model, bool enabled) const {
  const auto found = find(&model).first;
  require(found != nullptr, "no_backward_sync needs a model that has been through setup");
  if (!enabled || !found->parallel) return nullptr;
  const bool sent = std::exchange(found->parallel->sends, false);
  return {nullptr, [found, sent](void*) { found->parallel->sends = sent; }};
}

double Job::clip_gradients(torch::optim::Optimizer& optimizer, double max_norm,
                           double norm_type) const {
  std::vector<at::Tensor> slices;
  std::vector<at::Tensor> whole;
  for (const frontend::ParameterGroup& group : frontend::groups_of(optimizer)) {
    for (const at::Tensor& parameter : group.parameters) {
      if (parameter.grad().defined())
        (sharded(parameter) ? slices : whole).push_back(parameter.grad());
    }
  }
  const auto norm =
      distributed::total_norm(*rank_->group(), slices, whole, norm_type).item<double>();
  require(std::isfinite(norm), "the norm of the gradients is ", norm,
          ", so they cannot be clipped");
  slices.insert(slices.end(), whole.begin(), whole.end());
  for (const at::Tensor& gradient : slices) gradient.mul_(std::min(max_norm / (norm + 1e-6), 1.0));
  return norm;
}

void Job::save(const std::filesystem::path& path, const State& state) const {
  std::error_code ignored;  // Saving reports it.
  if (global_rank() == 0) std::filesystem::create_directories(path.parent_path(), ignored);
  save_on(*rank_->group(), state, path, true);
}

void Job::load(const std::filesystem::path& path, const State& state, bool strict) const {
  load_on(*rank_->group(), state, path, strict);
}

void Job::barrier() const { rank_->group()->exchange("barrier()"); }

void Job::broadcast(const at::Tensor& tensor, int source) const {
  rank_->group()->broadcast("broadcast()", tensor, source);
}

at::Tensor Job::all_reduce(const at::Tensor& tensor) const {
  return rank_->group()->all_gather("all_reduce()", tensor).sum(0).div(world_size());
}

at::Tensor Job::all_gather(const at::Tensor& tensor) const {
  return rank_->group()->all_gather("all_gather()", tensor);
}

}  // namespace strop
