#pragma once

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace strop {

/// The value of a symbol or an expression. Truth is the integer 1 or 0; a symbol that has no value
/// yet holds `std::monostate`.
using Number = std::variant<std::monostate, int64_t, double>;

int64_t as_integer(const Number& number);
double as_real(const Number& number);

/// Arithmetic on a graph's symbols: a size, a stride or a scalar argument. Immutable.
///
/// Sums and products are kept in one canonical order, so expressions that compare equal are equal
/// for all values of the symbols. The converse does not hold.
class Expr {
 public:
  Expr(int64_t value = 0) : value_(value) {}
  Expr(int value) : value_(value) {}

  static Expr real(double value);
  static Expr symbol(int index);
  /// Applies one of the operators listed in expr.cpp. Throws on any other.
  static Expr apply(std::string_view op, std::vector<Expr> operands);

  std::optional<int64_t> constant() const;
  std::optional<int> as_symbol() const;
  /// Empty for a constant or a symbol.
  std::string_view op() const;
  std::span<const Expr> operands() const;
  /// One more than the highest symbol in it.
  int symbols_needed() const;
  Number evaluate(std::span<const Number> symbols) const;
  std::string text() const;

  bool operator==(const Expr& other) const;

 private:
  struct Term;
  explicit Expr(Term term);

  int64_t value_ = 0;
  std::shared_ptr<const Term> term_;  // Null for an integer constant.
};

using Shape = std::vector<Expr>;

Expr operator+(const Expr& a, const Expr& b);
Expr operator-(const Expr& a, const Expr& b);
Expr operator*(const Expr& a, const Expr& b);
Expr product(std::span<const Expr> factors);
std::ostream& operator<<(std::ostream& out, const Expr& expr);

}  // namespace strop
