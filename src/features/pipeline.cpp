#include "features/pipeline.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>
#include <unordered_map>

namespace strop::features {
namespace {

using Json = nlohmann::ordered_json;
using kernels::Score;

constexpr int kMaxDepth = 32;
constexpr int64_t kAny = std::numeric_limits<int64_t>::max();
constexpr int64_t kMostClasses = 1 << 24;

struct Named {
  std::string_view name;
  Kind kind;
  Score score{};
};

constexpr auto kSteps = std::to_array<Named>({
    {"fill_missing", Kind::fill_missing},
    {"clamp", Kind::clamp},
    {"log", Kind::log},
    {"logit", Kind::logit},
    {"normalise", Kind::normalise},
    {"box_cox", Kind::box_cox},
    {"bucketize", Kind::bucketize},
    {"one_hot", Kind::one_hot},
    {"sigrid_hash", Kind::sigrid_hash},
    {"map_id", Kind::map_id},
    {"firstx", Kind::firstx},
    {"ngram", Kind::ngram},
    {"hashed_cross", Kind::hashed_cross},
    {"has_id_overlap", Kind::score, Score::overlaps},
    {"id_overlap_count", Kind::score, Score::overlap_count},
    {"get_max_count", Kind::score, Score::max_count},
    {"get_jaccard_similarity", Kind::score, Score::jaccard},
    {"get_cosine_similarity", Kind::score, Score::cosine},
    {"get_score_sum", Kind::score, Score::sum},
    {"get_score_min", Kind::score, Score::min},
    {"get_score_max", Kind::score, Score::max},
});

std::string shown(const Json& value) {
  const std::string text = value.dump(-1, ' ', true);
  return text.size() <= 60 ? text : text.substr(0, 57) + "...";
}

Json parse_json(std::string_view text) {
  std::string feature;
  std::vector<std::set<std::string>> keys;
  const auto watch = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    require(depth <= kMaxDepth, "it is nested more than ", kMaxDepth, " deep");
    if (event == Json::parse_event_t::object_start) keys.emplace_back();
    if (event == Json::parse_event_t::object_end) keys.pop_back();
    if (event == Json::parse_event_t::key) {
      const auto& key = parsed.get_ref<const std::string&>();
      if (depth == 1) feature = key;
      require(keys.back().insert(key).second, "'", key, "' is given twice");
    }
    return true;
  };
  const auto refuse = [&](std::string_view cause) {
    fail("the JSON is not valid",
         feature.empty() ? "" : str(" in or after feature '", feature, "'"), ": ", cause);
  };
  try {
    return Json::parse(text, watch, /*allow_exceptions=*/true, /*ignore_comments=*/true);
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    refuse(message.substr(message.find("] ") + 2));
  } catch (const Error& error) {
    refuse(error.what());
  }
  return {};
}

/// JSON has no word for these, so they are strings.
long double number_in(const Json& value, std::string_view name) {
  if (value.is_number_unsigned()) return value.get<uint64_t>();
  if (value.is_number_integer()) return value.get<int64_t>();
  if (value.is_number()) return value.get<double>();
  if (value == "inf" || value == "-inf") return value == "inf" ? HUGE_VALL : -HUGE_VALL;
  require(value == "nan", name, " must be a number, not ", shown(value));
  return NAN;
}

bool is_int64(const Json& value) {
  return value.is_number_integer() &&
         (!value.is_number_unsigned() || value.get<uint64_t>() <= kAny);
}

Array array_in(const Json& value, std::string_view name) {
  Array array{DType::i64};
  std::vector<const Json*> items{&value};
  while (!items.empty() && items[0]->is_array()) {
    array.sizes.push_back(std::ssize(*items[0]));
    std::vector<const Json*> inner;
    for (const Json* row : items) {
      require(row->is_array() && std::ssize(*row) == array.sizes.back(), "the rows of ", name,
              " must be of one length");
      for (const Json& item : *row) inner.push_back(&item);
    }
    items = std::move(inner);
  }
  require(!items.empty(), name, " must not be empty");
  if (!std::ranges::all_of(items, [](const Json* item) { return is_int64(*item); }))
    array.dtype = DType::f64;
  array.bytes.resize(items.size() * 8);
  for (size_t i = 0; i < items.size(); ++i) {
    const auto put = [&](auto number) { std::memcpy(&array.bytes[i * 8], &number, 8); };
    array.dtype == DType::i64
        ? put(items[i]->get<int64_t>())
        : put(static_cast<double>(number_in(*items[i], str("each of ", name))));
  }
  return array;
}

/// The keys of one JSON object, none of which may go unread.
class Fields {
 public:
  Fields(Json& object, std::string_view what) : object_(object) {
    require(object.is_object(), what, " must be an object, not ", shown(object));
  }

  Json* find(const char* key) {
    if (std::ranges::count(known_, key) == 0) known_.emplace_back(key);
    const auto found = object_.find(key);
    return found == object_.end() || found->is_null() ? nullptr : &*found;
  }

  Json& operator[](const char* key) {
    Json* value = find(key);
    if (value == nullptr) fail("'", key, "' is missing from ", shown(object_));
    return *value;
  }

  int64_t integer(const char* key, int64_t least, int64_t most,
                  std::optional<int64_t> otherwise = {}) {
    if (otherwise && find(key) == nullptr) return *otherwise;
    const Json& value = (*this)[key];
    // Spreadsheets and Python's 1e6 write whole numbers as reals.
    const bool is_whole =
        is_int64(value) || (value.is_number_float() && std::abs(value.get<double>()) <= 0x1p53 &&
                            value.get<double>() == std::floor(value.get<double>()));
    require(is_whole, key, " must be an integer that fits in int64, not ", shown(value));
    const auto number = value.get<int64_t>();
    require(number >= least, key,
            least == 1 ? " must be positive" : str(" must be at least ", least), ", not ", number);
    require(number <= most, key, " must be at most ", most, ", not ", number);
    return number;
  }

  long double number(const char* key, std::optional<long double> otherwise = {}) {
    if (otherwise && find(key) == nullptr) return *otherwise;
    const long double number = number_in((*this)[key], key);
    require(!std::isnan(number), key, " must not be NaN");
    return number;
  }

  void finish() const {
    for (const auto& item : object_.items()) {
      require(std::ranges::count(known_, item.key()) > 0, "there is no argument '", item.key(),
              "'; expected one of ", known_);
    }
  }

 private:
  Json& object_;
  std::vector<std::string> known_;
};

/// Fills a pipeline, and leaves the JSON as its outline.
class Parser {
 public:
  explicit Parser(Pipeline& pipeline) : pipeline_(pipeline) {}

  void add(const std::string& name, Json& declaration) {
    steps_ = 0;
    Chain parsed = chain(declaration, "a feature");
    pipeline_.features.push_back({name, std::move(parsed)});
  }

 private:
  size_t input(const Json& name) {
    require(name.is_string(), "input must be a name, not ", shown(name));
    const auto [entry, is_new] = inputs_.try_emplace(name.get<std::string>(), inputs_.size());
    if (is_new) pipeline_.inputs.push_back(entry->first);
    return entry->second;
  }

  Chain chain(Json& declaration, std::string_view what) {
    Fields fields(declaration, what);
    Json* steps = fields.find("steps");
    fields.find("input");
    fields.finish();
    Chain chain{input(fields["input"])};
    if (steps == nullptr) return chain;
    require(steps->is_array(), "steps must be a list, not ", shown(*steps));
    for (Json& each : *steps) chain.steps.push_back(step(each));
    return chain;
  }

  Step step(Json& declaration) {
    Fields fields(declaration, "a step");
    const Json& op = fields["op"];
    const auto* named =
        std::ranges::find(kSteps, op.is_string() ? op.get<std::string>() : "", &Named::name);
    if (named == kSteps.end()) {
      std::vector<std::string_view> names;
      std::ranges::transform(kSteps, std::back_inserter(names), &Named::name);
      fail("there is no op ", shown(op), "; expected one of ", names);
    }
    Step step{named->kind, named->name, named->score};
    try {
      read_arguments(step, fields, steps_++);
      fields.finish();
    } catch (const Error& error) {
      fail(step.name, ": ", error.what());
    }
    return step;
  }

  void read_arguments(Step& step, Fields& fields, int number) {
    const auto operand = [&](const char* key) {
      Json& value = fields[key];
      step.operands.push_back(value.is_string() ? Chain{input(value)} : chain(value, key));
    };
    // Says whether the table is left to be fitted.
    const auto table = [&](const char* key, bool may_be_fitted) {
      Table& added = pipeline_.tables.emplace_back(Table{pipeline_.features.size(), number, key});
      step.tables.push_back(pipeline_.tables.size() - 1);
      added.is_fitted = may_be_fitted && fields.find(key) == nullptr;
      if (!added.is_fitted) read_table(added, fields[key]);
      return added.is_fitted;
    };
    switch (step.kind) {
      case Kind::fill_missing: step.value = fields.number("value", 0); break;
      case Kind::log: step.value = fields.number("offset", 0); break;
      case Kind::clamp:
        step.min = fields.number("min", step.min);
        step.max = fields.number("max", step.max);
        require(step.min <= step.max, "min must not be above max");
        break;
      case Kind::logit:
        step.value = fields.number("eps", 1e-6);
        require(step.value >= 0 && step.value < 0.5, "eps must be from 0 up to 0.5");
        break;
      case Kind::normalise:
        if (const bool mean = table("mean", true); mean != table("std", true))
          fail("give both mean and std, or neither to fit them");
        break;
      case Kind::box_cox:
        table("lambda1", false);
        table("lambda2", false);
        break;
      case Kind::bucketize:
        if (!table("borders", true)) break;
        require(fields.find("buckets") != nullptr, "give borders, or a number of buckets to fit");
        step.n = fields.integer("buckets", 2, kMostClasses);
        break;
      case Kind::one_hot: step.n = fields.integer("classes", 1, kMostClasses); break;
      case Kind::map_id:
        step.max_value = fields.integer("unknown_buckets", 1, kAny / 2, 1);
        if (!table("vocabulary", true)) break;
        step.n = fields.integer("size", 1, kAny, kAny);
        step.min_count = fields.integer("min_count", 1, kAny, 1);
        break;
      case Kind::firstx: step.n = fields.integer("n", 0, kAny); break;
      case Kind::score:
        operand("matching");
        if (step.score >= Score::cosine) operand("matching_scores");
        if (step.score == Score::cosine) operand("scores");
        break;
      case Kind::ngram:
      case Kind::hashed_cross:
      case Kind::sigrid_hash:
        if (step.kind == Kind::ngram) step.n = fields.integer("n", 1, 64);
        if (step.kind == Kind::hashed_cross) operand("other");
        step.salt = fields.integer("salt", -kAny - 1, kAny, 0);
        step.max_value = fields.integer("max_value", 1, kAny);
        break;
    }
  }

  static void read_table(Table& table, Json& value) {
    if (value.is_object()) {
      Fields fields(value, table.argument);
      table.reference = fields.integer("tensor", 0, kAny);
      table.is_written = fields.find("written") != nullptr;
      return fields.finish();
    }
    table.literal = array_in(value, table.argument);
    table.is_written = true;
    value = {{"tensor", 0}, {"written", true}};
  }

  Pipeline& pipeline_;
  std::unordered_map<std::string, size_t> inputs_;
  int steps_ = 0;
};

}  // namespace

std::vector<size_t> Chain::list_sources() const {
  std::vector<size_t> sources{input};
  for (const Step& step : steps) {
    if (step.kind == Kind::score || step.kind == Kind::one_hot) sources.clear();
    if (step.kind == Kind::hashed_cross)
      std::ranges::copy(step.operands[0].list_sources(), std::back_inserter(sources));
  }
  return sources;
}

Pipeline::Pipeline(std::string_view json) {
  Json declarations = parse_json(json);
  require(declarations.is_object() && !declarations.empty(),
          "a pipeline must map the names of one or more features to their declarations, not ",
          shown(declarations));
  Parser parser(*this);
  for (const auto& item : declarations.items())
    naming(item.key(), [&] { parser.add(item.key(), item.value()); });
  outline = declarations.dump();
}

std::shared_ptr<const Pipeline> Pipeline::cached(std::string_view json) {
  // Each thread has a cache of its own, which needs no lock and survives a fork.
  constexpr size_t kCapacity = 64;
  thread_local std::vector<std::pair<std::string, std::shared_ptr<const Pipeline>>> recent;
  auto found = std::ranges::find_if(recent, [&](const auto& entry) { return entry.first == json; });
  if (found == recent.end()) {
    auto parsed = std::make_shared<const Pipeline>(json);
    if (recent.size() == kCapacity) recent.pop_back();
    found = recent.emplace(recent.end(), json, std::move(parsed));
  }
  std::rotate(recent.begin(), found, found + 1);
  return recent.front().second;
}

}  // namespace strop::features
