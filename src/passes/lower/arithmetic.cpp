// Elementwise arithmetic, comparisons, logic and casts, with torch's type promotion.
#include <cmath>

#include "kernels/map.h"
#include "passes/lower/lowering.h"
#include "passes/match.h"

namespace strop::lowering {
namespace {

int category_of(DType type) { return type == DType::boolean ? 0 : is_integer(type) ? 1 : 2; }

/// The type in which two operands are compared. A kind of number (truth, integer, real) beats a
/// lower kind; within a kind, tensors with dimensions beat those without, which beat Python's
/// numbers.
DType common_type(const Argument& a, const Argument& b) {
  const auto rank = [](const Argument& x) {
    if (const auto* value = x.get<Value*>())
      return std::pair((*value)->dtype(), (*value)->rank() > 0 ? 2 : 1);
    if (x.get<bool>() != nullptr) return std::pair(DType::boolean, 0);
    if (x.get<double>() != nullptr) return std::pair(DType::f32, 0);
    return std::pair(DType::i64, 0);
  };
  const auto [first, first_weight] = rank(a);
  const auto [second, second_weight] = rank(b);
  if (category_of(first) != category_of(second))
    return category_of(first) > category_of(second) ? first : second;
  if (first_weight != second_weight) return first_weight > second_weight ? first : second;
  if (size_of(first) != size_of(second)) return size_of(first) > size_of(second) ? first : second;
  return first == second ? first : is_integer(first) ? DType::i16 : DType::f32;
}

Results compare(Lowering& l) {
  const Argument& other = l["other"];
  const DType type = common_type(l["self"], other);
  if (!is_floating(type) && other.get<Expr>() != nullptr) {
    // Whether such a number wraps has changed between versions of torch.
    const Number example = l.graph().example(other.expr());
    require(std::holds_alternative<int64_t>(example), "it compares integers with a real number");
    const int64_t limit = int64_t{1} << std::min<int64_t>(8 * size_of(type) - 1, 62);
    require(type == DType::i64 || (other.expr().constant() && as_integer(example) < limit &&
                                   as_integer(example) >= (type == DType::u8 ? 0 : -limit)),
            "it compares with a number that may not fit ", type);
  }
  Value* a = l.operand("self", type);
  // In half precision, a number that is too large is compared as infinity.
  Value* b =
      other.get<Value*>() != nullptr ? l.operand("other", type) : l.scalar(type, l.number("other"));
  if (l.name() == "gt") return l.test("lt", b, a);
  if (l.name() == "ge") return l.test("le", b, a);
  return l.test(l.name(), a, b);
}

/// Truth values are floats in the kernels, so their arithmetic is spelled with other functions.
Value* binary(Lowering& l, const std::string& function, Value* a, Value* b) {
  if (a->dtype() != DType::boolean) return l.call(function, {a, b});
  if (function == "add" || function == "bitwise_or" || function == "maximum")
    return l.call("maximum", {a, b});
  if (function == "mul" || function == "bitwise_and" || function == "minimum")
    return l.call("minimum", {a, b});
  require(function == "bitwise_xor", "there is no kernel for bool");
  return l.test("ne", a, b);
}

Value* scaled(Lowering& l, Value* x, const std::string& factor) {
  if (l[factor].none() || l.number(factor) == 1) return x;
  l.require_fit(factor, l.dtype());
  return binary(l, "mul", x, l.term(factor));
}

Results add_or_subtract(Lowering& l) {
  const bool reversed = l.name() == "rsub";
  Value* a = l.term(reversed ? "other" : "self");
  Value* b = l.term(reversed ? "self" : "other");
  return binary(l, l.name() == "add" ? "add" : "sub", a, scaled(l, b, "alpha"));
}

/// Its result jumps, so it sees operands in half precision as eager does: rounded, but for a single
/// divisor of a quotient.
Value* divide_by_wholes(Lowering& l, const std::string& function) {
  const auto* divisor = l["other"].get<Value*>();
  const bool is_unrounded =
      function == "floor_divide" &&
      (divisor == nullptr || ((*divisor)->rank() == 0 && !is_half((*divisor)->dtype())));
  return binary(l, function, l.exactly(l.operand("self", l.dtype())),
                is_unrounded ? l.term("other") : l.exactly(l.operand("other", l.dtype())));
}

Results divide(Lowering& l) {
  const Argument& mode = l["rounding_mode"];
  if (!mode.none() && mode.text() == "floor") return divide_by_wholes(l, "floor_divide");
  if (mode.none() || !is_half(l.dtype()))
    return l.call(mode.none() ? "div" : "trunc_divide", {l.term("self"), l.term("other")});
  // Eager rounds the quotient before it cuts it, unless the divisor is one number.
  const auto* divisor = l["other"].get<Value*>();
  const bool is_number = divisor == nullptr || product((*divisor)->sizes()) == 1;
  Value* quotient = l.call("div", {l.exactly(l.operand("self", l.dtype())),
                                   divisor == nullptr || (*divisor)->rank() == 0
                                       ? l.term("other")
                                       : l.exactly(l.operand("other", l.dtype()))});
  return l.call("trunc", {is_number ? quotient : l.cast(quotient, l.dtype())});
}

/// The constant exponents that torch also computes without a general power.
Results power(Lowering& l) {
  Value* x = l.term("self");
  const Argument& exponent = l["exponent"];
  l.require_fit("exponent", l.dtype());
  require(l.dtype() != DType::boolean, "there is no kernel for bool");
  const bool is_constant =
      exponent.get<Value*>() == nullptr && l.number("exponent").symbols_needed() == 0;
  const double n = is_constant ? exponent.real() : 0;
  if (n == 1) return x;
  if (n == 2) return l.call("mul", {x, x});
  if (n == 3) return l.call("mul", {l.call("mul", {x, x}), x});
  if (n == 0.5) return l.call("sqrt", {x});
  if (n == -0.5) return l.call("rsqrt", {x});
  if (n == -1) return l.call("reciprocal", {x});
  if (n == -2) return l.call("reciprocal", {l.call("mul", {x, x})});
  return l.call("pow", {x, l.term("exponent")});
}

Results clamp(Lowering& l) {
  Value* x = l.operand("self", l.dtype());
  const bool is_hardtanh = l.name() == "hardtanh";
  for (const auto& [bound, function] : {std::pair(is_hardtanh ? "min_val" : "min", "maximum"),
                                        std::pair(is_hardtanh ? "max_val" : "max", "minimum")}) {
    if (l[bound].none()) continue;
    x = l.call(function, {x, l.operand(bound, l.dtype())});
  }
  return x;
}

Results logic(Lowering& l) {
  const std::string function = "bitwise" + l.name().substr(l.name().find('_'));
  return binary(l, function, l.operand("self", DType::boolean), l.operand("other", DType::boolean));
}

Value* is_zero(Lowering& l, Value* x) { return l.test("eq", x, l.scalar(x->dtype(), 0)); }

Results invert(Lowering& l) {
  Value* x = l.tensor("self");
  if (l.name() == "logical_not" || x->dtype() == DType::boolean) return is_zero(l, x);
  return l.call("bitwise_xor", {x, l.scalar(x->dtype(), -1)});
}

Results lerp(Lowering& l) {
  Value* start = l.term("self");
  Value* end = l.term("end");
  Value* weight = l.term("weight");
  Value* span = l.call("sub", {end, start});
  // From whichever end is nearer, so that both ends are exact.
  return l.call("where",
                {l.test("lt", l.call("abs", {weight}), l.real(0.5)),
                 l.call("add", {start, l.call("mul", {weight, span})}),
                 l.call("sub", {end, l.call("mul", {span, l.call("sub", {l.real(1), weight})})})});
}

Results add_product(Lowering& l) {
  Value* first = scaled(l, l.term("tensor1"), "value");
  Value* term = binary(l, l.name() == "addcmul" ? "mul" : "div", first, l.term("tensor2"));
  return binary(l, "add", l.term("self"), term);
}

/// What autocast rounds for a product, the model does not ask to have rounded. Inputs still are,
/// since a weight is worth keeping in fewer bits.
Results convert(Lowering& l) {
  l.ignore({"dtype"});
  Value* x = l.tensor("self");
  const bool may_stay =
      l.flag("is_autocast") && x->dtype() == DType::f32 && before_views(x)->producer != nullptr;
  return may_stay ? x : l.cast(x, l.dtype());
}

/// Eager takes the number out of a tensor, and refuses it unless it fits.
Results masked_fill(Lowering& l) {
  const DType to = l.dtype();
  if (const auto* value = l["value"].get<Value*>()) {
    const DType from = (*value)->dtype();
    const bool always_fits = from == to || from == DType::boolean || to == DType::boolean ||
                             (to == DType::f32 && from != DType::f64) ||
                             ((to == DType::i64 || to == DType::bf16) && is_integer(from));
    const float size = std::abs(constant_of<float>(*value).value_or(NAN));
    require(always_fits || (is_half(to) && (size <= largest_finite(to) || std::isinf(size))),
            "its value may not fit ", to);
  }
  return l.call("where",
                {l.operand("mask", DType::boolean), l.operand("value", to), l.tensor("self")});
}

void add_functions(Rules& rules) {
  for (const kernels::Function& function : kernels::all_functions()) {
    rules.table[std::string(function.name)] = [arity = function.arity](Lowering& l) -> Results {
      static const std::set<std::string> kSteps{"floor", "ceil", "trunc", "round", "sign"};
      Value* x =
          kSteps.contains(l.name()) ? l.exactly(l.operand("self", l.dtype())) : l.term("self");
      if (arity == 2) return binary(l, l.name(), x, l.term("other"));
      require(l.dtype() != DType::boolean, "there is no kernel for bool");
      return l.call(l.name(), {x});
    };
  }
}

}  // namespace

void add_arithmetic(Rules& rules) {
  add_functions(rules);
  rules.add({"add", "sub", "rsub"}, add_or_subtract);
  rules.add({"div"}, divide);
  rules.add({"floor_divide", "fmod", "remainder"},
            [](Lowering& l) { return divide_by_wholes(l, l.name()); });
  rules.add({"pow"}, power);
  rules.add({"eq", "ne", "lt", "le", "gt", "ge"}, compare);
  rules.add({"clamp", "clamp_min", "clamp_max", "hardtanh"}, clamp);
  rules.add({"logical_and", "logical_or", "logical_xor"}, logic);
  rules.add({"logical_not", "bitwise_not"}, invert);
  rules.add({"lerp"}, lerp);
  rules.add({"addcmul", "addcdiv"}, add_product);
  rules.add({"_to_copy", "clone", "lift_fresh_copy"}, convert);
  rules.add({"where"}, [](Lowering& l) {
    return l.call("where", {l.operand("condition", DType::boolean), l.operand("self", l.dtype()),
                            l.operand("other", l.dtype())});
  });
  rules.add({"masked_fill"}, masked_fill);
  // Nothing else has to see a number rounded to agree with these two.
  rules.add({"isnan"}, [](Lowering& l) {
    Value* x = l.widen(l.tensor("self"));
    return l.test("ne", x, x);
  });
  rules.add({"isinf"}, [](Lowering& l) {
    Value* size = l.cast(l.call("abs", {l.floats("self")}), l.tensor("self")->dtype());
    return l.test("eq", size, l.real(std::numeric_limits<double>::infinity()));
  });
}

}  // namespace strop::lowering
