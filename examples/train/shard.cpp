// Trains a small network on several ranks, with no Python in them, and resumes if it can:
//
//   shard CHECKPOINT STEPS [RANKS [replicate | REPLICAS]]
//   torchrun --nproc-per-node 2 --no-python shard CHECKPOINT STEPS
//   srun shard CHECKPOINT STEPS 1
#include <strop/job.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>

constexpr int64_t kWidth = 16;
constexpr int64_t kBatch = 12;  // Of all ranks together.

struct Block : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x) {
    const strop::Scope scope(*this);
    return scope.result(x + down(up(x).tanh()));
  }

  torch::nn::Linear up = register_module("up", torch::nn::Linear(kWidth, 4 * kWidth));
  torch::nn::Linear down = register_module("down", torch::nn::Linear(4 * kWidth, kWidth));
};

struct Network : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x) {
    const strop::Scope scope(*this);
    return scope.result(head(second->forward(first->forward(x))));
  }

  std::shared_ptr<Block> first = register_module("first", std::make_shared<Block>());
  std::shared_ptr<Block> second = register_module("second", std::make_shared<Block>());
  torch::nn::Linear head = register_module("head", torch::nn::Linear(kWidth, 1));
};

void train(const std::string& checkpoint, int64_t steps, int ranks, const std::string& layout) {
  strop::JobOptions options{.sharding = {.units = strop::is_a<Block>}, .devices = ranks};
  if (layout == "replicate") {
    options.strategy = strop::Strategy::replicate;
  } else if (!layout.empty()) {
    const int replicas = std::max(std::stoi(layout), 1);
    options.sharding.device_mesh = {replicas, ranks / replicas};
  }
  strop::Job job(options);
  job.launch();
  strop::Job::seed_everything(0);
  Network model;
  job.setup(model);

  // A slice has its parameter's number of dimensions.
  std::vector<torch::Tensor> matrices;
  std::vector<torch::Tensor> vectors;
  for (const torch::Tensor& p : model.parameters())
    (p.dim() >= 2 ? matrices : vectors).push_back(p);
  using Options = torch::optim::AdamWOptions;
  torch::optim::AdamW optimizer(matrices, Options(0.01).weight_decay(0.1));
  optimizer.add_param_group({vectors, std::make_unique<Options>(Options(0.01).weight_decay(0))});

  int64_t step = 0;
  const strop::State state = {{"model", model}, {"optimizer", optimizer}, {"step", step}};
  const torch::Tensor resumes = torch::full({}, std::filesystem::exists(checkpoint));
  job.broadcast(resumes);
  if (resumes.item<bool>()) job.load(checkpoint, state);

  for (; step < steps; ++step) {
    torch::Tensor loss;
    for (int part = 0; part < 2; ++part) {
      const strop::Guard accumulating = job.no_backward_sync(model, part == 0);
      const torch::Tensor x =
          torch::randn({kBatch, kWidth}).chunk(job.world_size())[job.global_rank()];
      loss = torch::mse_loss(model.forward(x), x.sin().sum(1, true));
      job.backward(loss / 2);
    }
    job.clip_gradients(optimizer, 1.0);
    optimizer.step();
    optimizer.zero_grad();
    job.print("step ", step, ": loss ", job.all_reduce(loss).item<double>());
  }
  job.save(checkpoint, state);
}

int main(int count, char** words) try {
  if (count < 3)
    throw std::invalid_argument("usage: shard CHECKPOINT STEPS [RANKS [replicate | REPLICAS]]");
  train(words[1], std::stoll(words[2]), count > 3 ? std::stoi(words[3]) : 2,
        count > 4 ? words[4] : "");
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
