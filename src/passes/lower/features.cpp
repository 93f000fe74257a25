// The op behind all of strop.features. Its list becomes the results of one native node.
#include "features/forms.h"
#include "passes/lower/lowering.h"

namespace strop::lowering {
namespace {

Results transforms(Lowering& l) {
  const std::vector<Value*> values = l["values"].values();
  Argument::List offsets = l["offsets"].list();
  require(offsets.size() == values.size(), "it has offsets for other inputs");
  std::vector<features::Operand> operands;
  for (size_t i = 0; i < values.size(); ++i) {
    const bool is_ragged = values[i]->is_ragged();
    require(offsets[i].none() || !offsets[i].value()->is_ragged(), "a size depends on data");
    operands.push_back({values[i]->dtype(), is_ragged ? 1 : values[i]->rank()});
    if (offsets[i].none()) continue;
    operands.back().offsets = {offsets[i].value()->dtype(), offsets[i].value()->rank()};
    offsets[i] = l.cast(offsets[i].value(), DType::i64);
  }

  const auto pipeline = features::Pipeline::cached(l["pipeline"].text());
  const std::vector<Value*>& results = l.source().results;
  std::vector<Type> types;
  for (const features::Form& form : features::forms_of(*pipeline, operands)) {
    const Value* result = results.at(types.size());
    require(!result->is_opaque() || form.is_list || form.more.empty(), result->type.opaque);
    types.push_back(result->is_opaque() ? Type::ragged(form.dtype) : result->type);
    if (!form.is_list) continue;
    types.push_back(results.at(types.size())->type);
    require(types.back().opaque.empty(), types.back().opaque);
  }
  Node& node = l.node("transforms",
                      {{"pipeline", l["pipeline"]},
                       {"values", values},
                       {"offsets", offsets},
                       {"tables", l["tables"]},
                       {"use_offsets", l.flag("use_offsets")}},
                      types);
  node.bindings = l.source().bindings;
  if (!node.bindings.empty()) l.effects.push_back(&node);
  return node.results;
}

}  // namespace

void add_features(Rules& rules) { rules.add_late({"strop.transforms"}, transforms); }

}  // namespace strop::lowering
