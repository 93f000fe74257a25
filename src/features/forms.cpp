#include "features/forms.h"

namespace strop::features {
namespace {

class Checker {
 public:
  Checker(const Pipeline& pipeline, std::span<const Operand> inputs)
      : pipeline_(pipeline), inputs_(inputs) {}

  Form chain(const Chain& chain) const {
    const auto& [dtype, rank, offsets] = inputs_[chain.input];
    const std::string& name = pipeline_.inputs[chain.input];
    require(
        dtype == DType::f32 || dtype == DType::f64 || dtype == DType::i32 || dtype == DType::i64,
        "'", name, "' has the dtype ", dtype, ", expected float32, float64, int32 or int64");
    if (offsets) {
      require(rank == 1, "the values of '", name, "' must have one dimension, not ", rank);
      require(offsets->first == DType::i64 || offsets->first == DType::i32, "the offsets of '",
              name, "' have the dtype ", offsets->first, ", expected int64 or int32");
      require(offsets->second == 1, "the offsets of '", name, "' must have one dimension, not ",
              offsets->second);
    }
    Form form{dtype, offsets.has_value(), chain.input};
    for (const Step& step : chain.steps) apply(step, form);
    require(rank_of(form) <= static_cast<int64_t>(kMaxRank), "it has more than ", kMaxRank,
            " dimensions");
    return form;
  }

 private:
  int64_t rank_of(const Form& form) const {
    return (form.extent == Form::Extent::same ? inputs_[form.input].rank : 1) +
           std::ssize(form.more);
  }

  void expect_ids(const Step& step, const Form& form) const {
    require(is_integer(form.dtype), step.name, ": '", pipeline_.inputs[form.input],
            "' has the dtype ", form.dtype, " here, expected int32 or int64 ids");
  }

  void expect_list(const Step& step, const Form& form) const {
    require(form.is_list, step.name, ": '", pipeline_.inputs[form.input],
            "' is dense here, expected a list: (values, offsets)");
  }

  void apply(const Step& step, Form& form) const {
    switch (step.kind) {
      case Kind::fill_missing:
      case Kind::clamp: break;
      case Kind::log:
      case Kind::logit:
      case Kind::normalise:
      case Kind::box_cox: form.dtype = DType::f32; break;
      case Kind::bucketize: form.dtype = DType::i32; break;
      case Kind::sigrid_hash:
      case Kind::map_id:
        expect_ids(step, form);
        form.dtype = DType::i64;
        break;
      case Kind::one_hot:
        expect_ids(step, form);
        if (form.is_list) form = {DType::f32, false, form.input, Form::Extent::rows};
        form.dtype = DType::f32;
        form.more.push_back(step.n);
        break;
      case Kind::ngram:
        expect_ids(step, form);
        form.dtype = DType::i64;
        [[fallthrough]];
      case Kind::firstx:
        expect_list(step, form);
        form.extent = Form::Extent::varies;
        break;
      case Kind::hashed_cross: return cross(step, form, chain(step.operands[0]));
      case Kind::score:
        expect_list(step, form);
        expect_ids(step, form);
        expect_ids(step, chain(step.operands[0]));
        for (const Chain& operand : step.operands) expect_list(step, chain(operand));
        form = {DType::f32, false, form.input, Form::Extent::rows};
        break;
    }
  }

  void cross(const Step& step, Form& form, const Form& other) const {
    expect_ids(step, form);
    expect_ids(step, other);
    require(rank_of(form) == rank_of(other), step.name, ": '", pipeline_.inputs[form.input],
            "' and '", pipeline_.inputs[other.input],
            "' must have as many dimensions; a list has one");
    form.dtype = DType::i64;
    if (form.is_list || other.is_list) form = {DType::i64, true, form.input, Form::Extent::varies};
  }

  const Pipeline& pipeline_;
  std::span<const Operand> inputs_;
};

}  // namespace

std::vector<Form> forms_of(const Pipeline& pipeline, std::span<const Operand> inputs) {
  require(inputs.size() == pipeline.inputs.size(), "found ", inputs.size(), " inputs, expected ",
          pipeline.inputs);
  std::vector<Form> forms;
  forms.reserve(pipeline.features.size());
  for (const Feature& feature : pipeline.features)
    forms.push_back(
        naming(feature.name, [&] { return Checker(pipeline, inputs).chain(feature.chain); }));
  return forms;
}

}  // namespace strop::features
