#include <CLI/CLI.hpp>
#include <iostream>

#include "base/printable.h"
#include "cli/commands.h"
#include "engine/runner.h"

namespace strop::cli {
namespace {

void print(const Json& json) {
  std::cout << json.dump(2, ' ', true, Json::error_handler_t::replace) << '\n';
}

ExitCode code_of(engine::Error::Kind kind) {
  switch (kind) {
    case engine::Error::Kind::input: return kBadInput;
    case engine::Error::Kind::needs_torch: return kNoTorch;
    case engine::Error::Kind::memory: return kNoMemory;
    default: return kBadFile;
  }
}

int answer(Answer (*command)(const Request&), const Request& request) {
  const bool as_json = request.as_json;
  const auto refuse = [&](ExitCode code, const std::string& message) {
    std::cerr << "strop: " << printable(message) << '\n';
    if (as_json) print({{"error", message}, {"exit_code", code}});
    return code;
  };
  try {
    const Answer answer = command(request);
    as_json ? print(answer.json) : void(std::cout << printable(answer.text));
    return kSuccess;
  } catch (const engine::Error& error) {
    return refuse(code_of(error.kind()), error.what());
  } catch (const std::exception& error) {
    const engine::Error known = engine::as_public(error, engine::Error::Kind::file);
    if (known.kind() == engine::Error::Kind::memory) return refuse(kNoMemory, known.what());
    return refuse(command == run ? kCannotWrite : kBadFile, error.what());
  }
}

void add_generation_options(CLI::App& to, Request& request) {
  CLI::App* prompt = to.add_option_group("The prompt")->require_option(1);
  prompt->add_option("--ids", request.ids, "Its ids, as in 464,1266,835");
  prompt->add_option("-i,--input", request.input,
                     "A safetensors file with its ids, or with the features of audio");
  to.add_option("--max-new-tokens", request.max_new_tokens, "The most ids to generate");
  to.add_option("--min-new-tokens", request.min_new_tokens, "Do not stop before this many");
  to.add_option("--stop", request.stop_ids, "The ids that end the answer");
  to.add_option("--repetition-penalty", request.repetition_penalty,
                "Above 1, it discourages ids that have come");
  CLI::Option* greedy = to.add_flag("--greedy", request.is_greedy, "Always take the likeliest id");
  to.add_option("--temperature", request.temperature, "Sample, at this temperature")
      ->excludes(greedy);
  to.add_option("--top-k", request.top_k, "Sample, from this many of the likeliest ids")
      ->excludes(greedy);
  to.add_option("--top-p", request.top_p, "Sample, from the likeliest ids that add up to this")
      ->excludes(greedy);
  to.add_option("--seed", request.seed, "Make sampling repeatable");
  to.footer("What is not given is as in the model's generation_config.");
}

int parse_and_answer(int argc, char** argv) {
  CLI::App app("Runs and examines the files of strop.export and strop.save.", "strop");
  app.footer(
      "Exit codes: 0 success; 1 the inputs do not suit the model; 2 a mistake in the command "
      "line;\n"
      "3 the file is unreadable, damaged or not valid; 4 it needs libtorch, which was not found;\n"
      "5 the output could not be written; 6 there is too little memory.");
  app.set_version_flag("--version", STROP_VERSION);
  app.require_subcommand(1);
  Request request;
  Answer (*chosen)(const Request&) = nullptr;
  const auto add = [&](const char* name, auto* command, const char* purpose) {
    CLI::App* sub = app.add_subcommand(name, purpose)->fallthrough()->callback([&chosen, command] {
      chosen = command;
    });
    const bool runs = command == run || command == bench || command == generate;
    sub->add_option("FILE", request.file,
                    runs ? "A file from strop.export"
                         : "A safetensors file, an index of shards, or a folder")
        ->required();
    return sub;
  };
  const auto add_common = [&](CLI::App* to) {
    to->add_flag("--json", request.as_json, "Answer in JSON");
    to->add_option("--threads", request.threads,
                   "The most threads to use; by default, one for each processor of the quota")
        ->check(CLI::Range(1, 256));
  };

  CLI::App* running = add("run", run, "Run an exported model once");
  running
      ->add_option("-i,--input", request.input,
                   "A safetensors file with a tensor for each of forward's parameters")
      ->required();
  running
      ->add_option("-o,--output", request.output,
                   "Where to write the results; a lone one is named 'output'")
      ->required();
  CLI::App* timing = add("bench", bench, "Measure an exported model's latency and throughput");
  timing->add_option("-i,--input", request.input,
                     "The inputs; by default, zeros of the sizes that it was exported with");
  timing->add_option("--seconds", request.seconds, "How long to measure")
      ->check(CLI::Range(0.0, 3600.0))
      ->capture_default_str();
  timing->add_option("--callers", request.callers, "Threads that call at once")
      ->check(CLI::Range(1, 256))
      ->capture_default_str();
  CLI::App* generating =
      add("generate", generate, "Print the ids that a model generates, one a line, as they come");
  add_generation_options(*generating, request);
  for (CLI::App* sub : {running, timing, generating})
    sub->add_flag("!--no-verify", request.verify, "Do not check the weights' checksums");
  CLI::App* showing =
      add("inspect", inspect, "Show a file's tree of names, its sizes and its program");
  showing->add_option("--depth", request.depth, "Levels of the tree to show; 0 for all")
      ->check(CLI::NonNegativeNumber)
      ->capture_default_str();
  showing->add_flag("--program", request.program, "Also list every node of every program");
  CLI::App* checking = add("verify", verify, "Check a file's structure, checksums and program");
  for (CLI::App* each : {&app, running, timing, generating, showing, checking}) add_common(each);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kSuccess : kUsage;
  }
  return answer(chosen, request);
}

}  // namespace
}  // namespace strop::cli

// NOLINTNEXTLINE(bugprone-exception-escape): only a mistake in the options above could.
int main(int argc, char** argv) {
  const int code = strop::cli::parse_and_answer(argc, argv);
  if (std::cout.flush() || code != strop::cli::kSuccess) return code;
  std::cerr << "strop: the answer could not be written to the standard output\n";
  return strop::cli::kCannotWrite;
}
