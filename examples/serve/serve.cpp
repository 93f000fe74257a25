// Serves a model of one float32 matrix from four threads, with no libtorch and no Python.
#include <strop/engine.h>

#include <future>
#include <iostream>
#include <numeric>

using strop::engine::Model;
using strop::engine::Tensor;

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: serve MODEL.safetensors");
  const Model model = Model::open(argv[1]);
  const auto& input = model.inputs().at(0);

  std::vector<std::future<float>> answers;
  for (int64_t rows = 1; rows <= 4; ++rows) {
    answers.push_back(std::async(std::launch::async, [&, rows] {
      const std::vector<float> ones(rows * input.sizes.at(1), 1);
      const auto results = model.run({{input.name, Tensor::view(ones, {rows, input.sizes[1]})}});
      const auto values = results.at("output").values<float>();
      return std::accumulate(values.begin(), values.end(), 0.0F);
    }));
  }
  for (auto& answer : answers) std::cout << answer.get() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
