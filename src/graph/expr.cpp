#include "graph/expr.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>

#include "base/error.h"

namespace strop {
namespace {

using I = int64_t;

I floor_div(I a, I b) {
  require(b != 0 && (b != -1 || a != INT64_MIN), "cannot divide ", a, " by ", b);
  return a / b - static_cast<I>(a % b != 0 && (a < 0) != (b < 0));
}

I add(I a, I b) {
  require(!__builtin_add_overflow(a, b, &a), "a sum of sizes overflows");
  return a;
}

I multiply(I a, I b) {
  require(!__builtin_mul_overflow(a, b, &a), "a product of sizes overflows");
  return a;
}

Number power(I base, I exponent) {
  if (exponent < 0 || exponent > 64) return std::pow(base, exponent);
  I result = 1;
  while (exponent-- > 0) result = multiply(result, base);
  return result;
}

Number whole(double x) {
  require(std::abs(x) < 0x1p63, x, " does not fit in an integer");
  return static_cast<I>(x);
}

}  // namespace

/// `integer` is used if there is one and all the operands are integers. An arity of 0 folds any
/// number of operands; operators of one operand ignore the second.
struct Operator {
  std::string_view name;
  size_t arity;
  Number (*integer)(I, I);
  Number (*real)(double, double);
};

namespace {

// clang-format off
constexpr auto kOperators = std::to_array<Operator>({
    {"add", 0, [](I a, I b) -> Number { return add(a, b); }, [](double a, double b) -> Number { return a + b; }},
    {"mul", 0, [](I a, I b) -> Number { return multiply(a, b); }, [](double a, double b) -> Number { return a * b; }},
    {"max", 0, [](I a, I b) -> Number { return std::max(a, b); }, [](double a, double b) -> Number { return std::max(a, b); }},
    {"min", 0, [](I a, I b) -> Number { return std::min(a, b); }, [](double a, double b) -> Number { return std::min(a, b); }},
    {"floordiv", 2, [](I a, I b) -> Number { return floor_div(a, b); }, nullptr},
    {"mod", 2, [](I a, I b) -> Number { return add(a, multiply(-1, multiply(floor_div(a, b), b))); }, nullptr},
    {"div", 2, nullptr, [](double a, double b) -> Number { require(b != 0, "division by zero"); return a / b; }},
    {"pow", 2, power, [](double a, double b) -> Number { return std::pow(a, b); }},
    {"eq", 2, [](I a, I b) -> Number { return I{a == b}; }, [](double a, double b) -> Number { return I{a == b}; }},
    {"lt", 2, [](I a, I b) -> Number { return I{a < b}; }, [](double a, double b) -> Number { return I{a < b}; }},
    {"le", 2, [](I a, I b) -> Number { return I{a <= b}; }, [](double a, double b) -> Number { return I{a <= b}; }},
    {"real", 1, nullptr, [](double a, double) -> Number { return a; }},
    {"sqrt", 1, nullptr, [](double a, double) -> Number { return std::sqrt(a); }},
    {"floor", 1, [](I a, I) -> Number { return a; }, [](double a, double) { return whole(std::floor(a)); }},
    {"ceil", 1, [](I a, I) -> Number { return a; }, [](double a, double) { return whole(std::ceil(a)); }},
    {"trunc", 1, [](I a, I) -> Number { return a; }, [](double a, double) { return whole(a); }},
    {"round", 1, [](I a, I) -> Number { return a; }, [](double a, double) { return whole(std::nearbyint(a)); }},
    {"if", 3, nullptr, nullptr},
});
// clang-format on

Number combine(const Operator& op, const Number& a, const Number& b) {
  const bool integers = std::holds_alternative<I>(a) && std::holds_alternative<I>(b);
  if (op.real == nullptr || (integers && op.integer != nullptr)) {
    return op.integer(as_integer(a), as_integer(b));
  }
  return op.real(as_real(a), as_real(b));
}

}  // namespace

int64_t as_integer(const Number& number) {
  require(std::holds_alternative<I>(number), "expected an integer");
  return std::get<I>(number);
}

double as_real(const Number& number) {
  const double* real = std::get_if<double>(&number);
  return real != nullptr ? *real : static_cast<double>(as_integer(number));
}

/// An operator with its operands, a symbol, or else a real constant.
struct Expr::Term {
  const Operator* op = nullptr;
  std::vector<Expr> operands;
  int symbol = -1;
  double real = 0;
  std::string text;
};

Expr::Expr(Term term) : term_(std::make_shared<const Term>(std::move(term))) {}

Expr Expr::real(double value) {
  return Expr(Term{.real = value, .text = str(std::showpoint, std::setprecision(17), value)});
}

Expr Expr::symbol(int index) { return Expr(Term{.symbol = index, .text = str("s", index)}); }

Expr Expr::apply(std::string_view name, std::vector<Expr> operands) {
  const auto* op = std::ranges::find(kOperators, name, &Operator::name);
  require(op != kOperators.end(), "sizes cannot be computed with '", name, "'");
  require(op->arity == 0 ? !operands.empty() : operands.size() == op->arity, "'", name,
          "' cannot take ", operands.size(), " operands");
  if (name == "if") {
    if (const auto condition = operands[0].constant()) return operands[*condition != 0 ? 1 : 2];
  }

  Term term{.op = op};
  if (op->arity == 0) {
    std::optional<Number> folded;
    for (const Expr& operand : operands) {
      const bool nested = operand.term_ && operand.term_->op == op;
      for (const Expr& part :
           nested ? std::span(operand.term_->operands) : std::span(&operand, 1)) {
        if (part.term_) {
          term.operands.push_back(part);
        } else {
          folded = folded ? combine(*op, *folded, part.value_) : part.value_;
        }
      }
    }
    std::ranges::sort(term.operands, {},
                      [](const Expr& e) -> const std::string& { return e.term_->text; });
    const bool neutral =
        (name == "add" && folded == Number(I{0})) || (name == "mul" && folded == Number(I{1}));
    if (folded && (!neutral || term.operands.empty())) {
      term.operands.insert(term.operands.begin(), as_integer(*folded));
    }
    if (term.operands.size() == 1) return term.operands[0];
  } else {
    term.operands = std::move(operands);
  }

  const bool infix = name == "add" || name == "mul";
  term.text = str(infix ? "" : name, "(");
  for (const Expr& operand : term.operands) {
    if (&operand != term.operands.data()) term.text += !infix ? ", " : name == "add" ? " + " : "*";
    term.text += operand.text();
  }
  term.text += ")";

  Expr expr(std::move(term));
  if (expr.symbols_needed() > 0) return expr;
  const Number value = expr.evaluate({});
  return std::holds_alternative<I>(value) ? Expr(as_integer(value)) : real(as_real(value));
}

std::optional<int64_t> Expr::constant() const {
  return term_ ? std::nullopt : std::optional(value_);
}

std::optional<int> Expr::as_symbol() const {
  return term_ && term_->symbol >= 0 ? std::optional(term_->symbol) : std::nullopt;
}

std::string_view Expr::op() const { return term_ && term_->op != nullptr ? term_->op->name : ""; }

std::span<const Expr> Expr::operands() const {
  return term_ ? std::span(term_->operands) : std::span<const Expr>();
}

int Expr::symbols_needed() const {
  if (!term_) return 0;
  int needed = term_->symbol + 1;
  for (const Expr& operand : term_->operands) needed = std::max(needed, operand.symbols_needed());
  return needed;
}

Number Expr::evaluate(std::span<const Number> symbols) const {
  if (!term_) return value_;
  const Term& term = *term_;
  if (term.symbol >= 0) {
    require(term.symbol < std::ssize(symbols) && symbols[term.symbol].index() != 0, term.text,
            " has no value");
    return symbols[term.symbol];
  }
  if (term.op == nullptr) return term.real;
  Number result = term.operands[0].evaluate(symbols);
  if (term.op->arity == 3) return term.operands[as_real(result) != 0 ? 1 : 2].evaluate(symbols);
  if (term.op->arity == 1) return combine(*term.op, result, result);
  for (const Expr& operand : std::span(term.operands).subspan(1)) {
    result = combine(*term.op, result, operand.evaluate(symbols));
  }
  return result;
}

std::string Expr::text() const { return term_ ? term_->text : std::to_string(value_); }

bool Expr::operator==(const Expr& other) const {
  if (!term_ || !other.term_) return term_ == other.term_ && value_ == other.value_;
  return term_->text == other.term_->text;
}

Expr operator+(const Expr& a, const Expr& b) { return Expr::apply("add", {a, b}); }
Expr operator-(const Expr& a, const Expr& b) { return a == b ? 0 : a + b * -1; }
Expr operator*(const Expr& a, const Expr& b) { return Expr::apply("mul", {a, b}); }

Expr product(std::span<const Expr> factors) {
  return factors.empty() ? 1 : Expr::apply("mul", {factors.begin(), factors.end()});
}

std::ostream& operator<<(std::ostream& out, const Expr& expr) { return out << expr.text(); }

}  // namespace strop
