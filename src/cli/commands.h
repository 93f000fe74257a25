#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>

#include "strop/engine.h"

namespace strop::cli {

using Json = nlohmann::ordered_json;

enum ExitCode : uint8_t {
  kSuccess,
  kBadInput,
  kUsage,
  kBadFile,
  kNoTorch,
  kCannotWrite,
  kNoMemory
};

struct Request {
  std::string file;
  std::string input;
  std::string output;
  int threads = 0;
  int callers = 1;
  double seconds = 2;
  int depth = 3;
  bool verify = true;
  bool program = false;
  bool as_json = false;
  // For generating. What is not given is as in the file.
  std::optional<std::string> ids;
  std::optional<std::string> stop_ids;
  std::optional<int64_t> max_new_tokens;
  std::optional<int64_t> min_new_tokens;
  bool is_greedy = false;
  std::optional<double> temperature;
  std::optional<int64_t> top_k;
  std::optional<double> top_p;
  std::optional<double> repetition_penalty;
  std::optional<uint64_t> seed;
};

/// What a command has to say, in both forms.
struct Answer {
  Json json;
  std::string text;
};

Answer run(const Request& request);
Answer bench(const Request& request);
/// Unless the answer is in JSON, it prints each id as it comes.
Answer generate(const Request& request);
Answer inspect(const Request& request);
Answer verify(const Request& request);

engine::Tensors read_inputs(const std::string& path);

/// Loads libtorch only if the file needs it.
engine::Model open_model(const Request& request);

}  // namespace strop::cli
