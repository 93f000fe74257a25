// The commands that run a model.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <future>
#include <iomanip>

#include "cli/commands.h"
#include "engine/own_pool.h"
#include "engine/runner.h"
#include "store/writer.h"

namespace strop::cli {
namespace {

using Clock = std::chrono::steady_clock;

double milliseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

/// Lists are empty, which makes offsets of zero valid.
engine::Tensors zero_inputs(const std::string& path) {
  const auto package = engine::Package::read(store::Reader(path));
  const Graph& graph = package.programs.back().graph;
  const engine::Variant variant(graph, package.programs.back().sources);
  engine::Tensors inputs;
  for (const Input* input : variant.inputs()) {
    Dims sizes;
    for (const Expr& size : input->value->sizes()) sizes.push_back(as_integer(graph.example(size)));
    const bool is_list = std::ranges::any_of(input->value->uses, [&](const Node* user) {
      if (user->op != "transforms") return false;
      const std::vector<Value*> values = (*user)["values"].values();
      const auto found = std::ranges::find(values, input->value);
      return found != values.end() && !(*user)["offsets"][found - values.begin()].none();
    });
    inputs.try_emplace(package.interface.inputs[inputs.size()],
                       engine::outer_type(input->value->dtype()), is_list ? Dims{0} : sizes);
  }
  return inputs;
}

}  // namespace

engine::Tensors read_inputs(const std::string& path) try {
  const store::Reader file(path);
  engine::OwnPool alone(1);
  file.verify(file.everything(), alone, [](int64_t) {});
  engine::Tensors inputs;
  for (const store::Entry& entry : file.header().entries) {
    const auto dtype = dtype_named(entry.type->name);
    if (!dtype) fail("input '", entry.name, "' is ", entry.type->code, ", which no model takes");
    engine::Tensor& tensor =
        inputs.try_emplace(entry.name, engine::outer_type(*dtype), entry.sizes).first->second;
    file.read_part(entry, 0,
                   std::span(static_cast<std::byte*>(tensor.mutable_data()), entry.bytes));
  }
  for (const auto& [alias, owner] : file.header().ties) inputs.emplace(alias, inputs.at(owner));
  return inputs;
} catch (const Error& error) {
  throw engine::as_public(error, engine::Error::Kind::input);
}

Answer run(const Request& request) {
  const auto start = Clock::now();
  std::error_code ignored;
  require(!std::filesystem::equivalent(request.file, request.output, ignored),
          "the output would replace the model");
  const engine::Model model = open_model(request);
  const engine::Tensors results = model.run(read_inputs(request.input));
  Answer answer{{{"first_result_ms", milliseconds_since(start)}, {"outputs", Json::object()}}};
  store::Header header;
  for (const std::string& name : model.outputs()) {
    const engine::Tensor& result = results.at(name);
    const std::string_view dtype = name_of(engine::inner_type(result.dtype()));
    header.entries.push_back({name, &store::ElementType::with_name(dtype), result.sizes()});
    answer.json["outputs"][name] = {{"dtype", dtype}, {"sizes", result.sizes()}};
    answer.text += str(name, ": ", dtype, result.sizes(), '\n');
  }
  const auto source = [&](size_t i, int64_t offset, std::span<std::byte> to) {
    std::memcpy(to.data(),
                static_cast<const std::byte*>(results.at(model.outputs()[i]).data()) + offset,
                to.size());
  };
  store::write_file(request.output, std::move(header), source, [](int64_t) {});
  return answer;
}

Answer bench(const Request& request) {
  const auto start = Clock::now();
  const engine::Model model = open_model(request);
  const double opening = milliseconds_since(start);
  const engine::Tensors inputs =
      request.input.empty() ? zero_inputs(request.file) : read_inputs(request.input);
  const auto first_call = Clock::now();
  model.run(inputs);
  const double first = opening + milliseconds_since(first_call);

  const auto begin = Clock::now();
  const auto call_until_done = [&] {
    std::vector<double> times;
    do {
      const auto before = Clock::now();
      model.run(inputs);
      times.push_back(milliseconds_since(before));
    } while (milliseconds_since(begin) < 1e3 * request.seconds);
    return times;
  };
  std::vector<std::future<std::vector<double>>> others;
  for (int i = 1; i < request.callers; ++i)
    others.push_back(std::async(std::launch::async, call_until_done));
  std::vector<double> times = call_until_done();
  for (auto& other : others) std::ranges::copy(other.get(), std::back_inserter(times));
  const double rate = 1e3 * static_cast<double>(times.size()) / milliseconds_since(begin);
  std::ranges::sort(times);
  const double median = times[times.size() / 2];
  const double tail = times[times.size() * 99 / 100];
  return {{{"calls", times.size()},
           {"median_ms", median},
           {"p99_ms", tail},
           {"calls_per_second", rate},
           {"first_result_ms", first}},
          str(std::fixed, std::setprecision(3), "Median ", median, " ms, p99 ", tail, " ms, over ",
              times.size(), " calls\n", std::setprecision(1), rate,
              " calls a second\nFirst result after ", first, " ms\n")};
}

}  // namespace strop::cli
