// Fine-tunes a classifier that Python has exported with `train=True`, and saves a checkpoint that
// `strop.load` puts back into the original model:
//
//   finetune MODEL DATA CHECKPOINT STEPS
//
// DATA is a safetensors file with the model's inputs under their names, and the right `classes`.
#include <strop/module.h>
#include <strop/state.h>
#include <torch/optim/adamw.h>

#include <iostream>

constexpr int64_t kBatch = 8;

int main(int count, char** words) try {
  if (count != 5) throw std::invalid_argument("usage: finetune MODEL DATA CHECKPOINT STEPS");
  strop::OpenedModule model(words[1]);
  model.train();
  torch::optim::AdamW optimizer(model.parameters(), 0.01);

  torch::Tensor classes;
  std::vector<torch::Tensor> inputs(model.inputs().size());
  strop::State data = {{"classes", classes}};
  for (size_t i = 0; i < inputs.size(); ++i)
    data.entries.emplace_back(model.inputs()[i], inputs[i]);
  strop::load(data, words[2]);

  for (int64_t step = 0; step < std::stoll(words[4]); ++step) {
    const torch::Tensor rows = (torch::arange(kBatch) + step * kBatch) % classes.size(0);
    std::vector<torch::Tensor> batch = inputs;
    for (torch::Tensor& x : batch) x = x.index_select(0, rows);
    const torch::Tensor loss =
        torch::cross_entropy_loss(model.forward(batch).at(0), classes.index_select(0, rows));
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    std::cout << "step " << step << ": loss " << loss.item<double>() << '\n';
  }
  strop::save(model, words[3]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
