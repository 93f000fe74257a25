// The commands that only read a file.
#include <algorithm>
#include <deque>
#include <iomanip>
#include <unordered_map>

#include "base/dotted_path.h"
#include "cli/commands.h"
#include "engine/decoder.h"
#include "engine/own_pool.h"
#include "engine/package.h"
#include "graph/print.h"
#include "runtime/program.h"
#include "store/folder.h"
#include "store/omissions.h"

namespace strop::cli {
namespace {

std::string size_text(int64_t bytes) {
  const int scale = bytes >= 1 << 30 ? 3 : bytes >= 1 << 20 ? 2 : bytes >= 1 << 10 ? 1 : 0;
  return str(std::fixed, std::setprecision(scale > 0 ? 1 : 0),
             static_cast<double>(bytes) / (1 << (10 * scale)), ' ',
             std::array{"B", "KiB", "MiB", "GiB"}[scale]);
}

/// Names by their segments, in the file's order, with the bytes below each.
class Tree {
 public:
  explicit Tree(int depth) : depth_(depth > 0 ? std::min(depth, kDeepest) : kDeepest) {}

  void add(std::string_view name, int64_t bytes, const std::string& note) {
    size_t node = 0;
    for (size_t begin = 0, level = 0; begin <= name.size() && static_cast<int>(level) < depth_;
         ++level) {
      const size_t end = std::min(name.find('.', begin), name.size());
      const auto [found, is_new] = numbers_.try_emplace(name.substr(0, end), nodes_.size());
      if (is_new) {
        nodes_[node].children.push_back(nodes_.size());
        nodes_.push_back({std::string(2 * level, ' ').append(name.substr(begin, end - begin))});
      }
      node = found->second;
      nodes_[node].bytes += bytes;
      if (end == name.size()) nodes_[node].note = note;
      begin = end + 1;
    }
  }

  void print(std::string& out, size_t parent = 0) const {
    for (const size_t child : nodes_[parent].children) {
      const Node& node = nodes_[child];
      out += str(std::left, std::setw(44), node.label, std::right, std::setw(10),
                 size_text(node.bytes), node.note.empty() ? "" : "  ", node.note, '\n');
      print(out, child);
    }
  }

 private:
  static constexpr int kDeepest = 64;
  struct Node {
    std::string label;
    int64_t bytes = 0;
    std::string note;
    std::vector<size_t> children;
  };
  int depth_;
  std::vector<Node> nodes_{1};
  std::unordered_map<std::string_view, size_t> numbers_;
};

bool has_program(const store::Reader& file) {
  return file.header().metadata.contains(engine::Package::kKey);
}

bool is_trainable(const store::Reader& file) {
  return file.header().metadata.contains(engine::Package::kTrainKey);
}

bool generates(const store::Reader& file) {
  return file.header().metadata.contains(engine::Package::kGenerationKey);
}

void check_programs(const store::Reader& file, const std::string& key) {
  const auto check = [](Graph& graph) {
    Program(std::move(graph), [](const Node&) { return nullptr; });
  };
  for (auto& part : engine::Package::read(file, key).programs) {
    check(part.graph);
    if (part.backward) check(part.backward->graph);
  }
}

void add_program(const store::Reader& file, bool with_nodes, Answer& answer) {
  const auto package = engine::Package::read(file);
  Json& json = answer.json["program"];
  json = {{"inputs", Json::object()},
          {"outputs", package.interface.outputs},
          {"torch_ops", package.torch_ops()},
          {"trainable", is_trainable(file)},
          {"generates", generates(file)}};
  const engine::Variant general(package.programs.back().graph, package.programs.back().sources);
  answer.text += "\nInputs:\n";
  for (size_t i = 0; i < general.inputs().size(); ++i) {
    const Value& value = *general.inputs()[i]->value;
    Json sizes = Json::array();
    for (const Expr& size : value.sizes()) {
      const auto fixed = size.constant();
      sizes.push_back(fixed ? Json(*fixed) : Json());
    }
    json["inputs"][package.interface.inputs[i]] = {{"dtype", name_of(value.dtype())},
                                                   {"sizes", sizes}};
    answer.text += str("  ", package.interface.inputs[i], ": ", value.dtype(), value.sizes(), '\n');
  }
  answer.text += str("Outputs: ", package.interface.outputs,
                     "\nTrainable: ", is_trainable(file) ? "yes" : "no",
                     generates(file) ? "\nGenerates: yes" : "",
                     "\nOps that need libtorch:", json["torch_ops"].empty() ? " none\n" : "\n");
  for (const auto& [op, count] : package.torch_ops())
    answer.text += str("  ", op, " x", count, '\n');
  for (const auto& part : package.programs) {
    std::map<std::string, int> ops;
    for (const Node& node : part.graph.nodes()) ++ops[node.op];
    json["programs"].push_back({{"ops", ops}});
    answer.text += str("Program ", json["programs"].size(), " of ", package.programs.size(), ":");
    for (const auto& [op, count] : ops) answer.text += str(' ', op, " x", count);
    answer.text += '\n';
    if (!with_nodes) continue;
    json["programs"].back()["text"] = describe(part.graph);
    answer.text += describe(part.graph);
  }
}

/// A file, or the shards of a checkpoint.
std::deque<store::Reader> open_all(const store::Path& path) {
  const store::CheckpointFiles shards = store::files_at(path);
  std::deque<store::Reader> files;
  for (const store::Path& each : shards.files) files.emplace_back(each);
  for (const auto& [key, file] : shards.listed) {
    if (files[file].find(key) == nullptr) fail(shards.lacking(key, file));
  }
  return files;
}

bool have_checksums(const std::deque<store::Reader>& files) {
  return std::ranges::all_of(files,
                             [](const auto& file) { return file.header().checksums.has_value(); });
}

Json names_of(const std::deque<store::Reader>& files) {
  Json names = Json::array();
  for (const store::Reader& file : files) names.push_back(file.path().filename().string());
  return names;
}

/// Says which files a folder or an index stood for.
std::string source_of(const std::deque<store::Reader>& files, const store::Path& given) {
  if (files.size() > 1) return str(" in ", files.size(), " shards");
  return files[0].path() == given ? "" : " in " + files[0].path().filename().string();
}

}  // namespace

Answer inspect(const Request& request) {
  const std::deque<store::Reader> files = open_all(request.file);
  Tree tree(request.depth);
  Json tensors = Json::array();
  nlohmann::json ties = nlohmann::json::object();
  int64_t bytes = 0;
  for (const store::Reader& file : files) {
    for (const store::Entry& entry : file.header().entries) {
      const std::string_view dtype = entry.type->name.empty() ? entry.type->code : entry.type->name;
      tree.add(entry.name, entry.bytes, str(dtype, entry.sizes));
      tensors.push_back(
          {{"name", entry.name}, {"dtype", dtype}, {"sizes", entry.sizes}, {"bytes", entry.bytes}});
      bytes += entry.bytes;
    }
    for (const auto& [alias, owner] : file.header().ties) {
      tree.add(alias, 0, "tied to " + owner);
      ties[alias] = owner;
    }
  }
  const std::vector<std::string> omitted = store::omitted_from(files[0]);
  for (const std::string& name : omitted) tree.add(name, 0, "left out by keep_originals=False");
  const bool is_own = have_checksums(files);
  const int version = store::format_version(files[0].header());
  const std::string summary =
      str(is_own ? str("Strop format ", version) : "Plain safetensors", ": ", tensors.size(),
          " tensors", source_of(files, request.file), ", ", size_text(bytes), "\n\n");
  Answer answer{{{"format_version", is_own ? Json(version) : Json()},
                 {"files", names_of(files)},
                 {"bytes", bytes},
                 {"tensors", std::move(tensors)},
                 {"ties", ties},
                 {"omitted", omitted},
                 {"program", nullptr}},
                summary};
  tree.print(answer.text);
  if (has_program(files[0])) add_program(files[0], request.program, answer);
  return answer;
}

Answer verify(const Request& request) {
  const std::deque<store::Reader> files = open_all(request.file);
  engine::OwnPool pool(request.threads);
  size_t tensors = 0;
  for (const store::Reader& file : files) {
    tensors += file.header().entries.size();
    file.verify(file.everything(), pool, [](int64_t) {});
    store::omitted_from(file);
    if (has_program(file)) check_programs(file, engine::Package::kKey);
    if (generates(file)) engine::Decoder::open(file, {.threads = 1, .verify = false});
    if (!is_trainable(file)) continue;
    for (const char* key : {engine::Package::kTrainKey, engine::Package::kEvalKey})
      check_programs(file, key);
  }
  return {{{"ok", true},
           {"files", names_of(files)},
           {"tensors", tensors},
           {"checksums", have_checksums(files)},
           {"program", has_program(files[0])}},
          str("OK: ", tensors, " tensors", source_of(files, request.file),
              have_checksums(files) ? " match their checksums"
                                    : " are all there, but the file has no checksums",
              has_program(files[0]) ? ", and the program is valid\n" : "\n")};
}

}  // namespace strop::cli
