#pragma once

#include <string>
#include <variant>
#include <vector>

#include "base/error.h"
#include "base/layout.h"
#include "graph/expr.h"

namespace strop {

struct Value;

/// One argument of a node: nothing, a constant, arithmetic on symbols, a value, or a list of these.
class Argument {
 public:
  using List = std::vector<Argument>;

  Argument() = default;
  Argument(bool flag) : held_(flag) {}
  Argument(int number) : held_(Expr(number)) {}
  Argument(int64_t number) : held_(Expr(number)) {}
  Argument(Expr expr) : held_(std::move(expr)) {}
  Argument(double number) : held_(number) {}
  Argument(std::string text) : held_(std::move(text)) {}
  Argument(const char* text) : held_(std::string(text)) {}
  /// A null value is no argument.
  Argument(Value* value) {
    if (value != nullptr) held_ = value;
  }
  template <class T>
  Argument(const std::vector<T>& items) : held_(List(items.begin(), items.end())) {}

  bool none() const { return held_.index() == 0; }
  template <class T>
  const T* get() const {
    return std::get_if<T>(&held_);
  }

  // Each of these throws if the argument is something else.
  bool flag() const { return as<bool>("a flag"); }
  const Expr& expr() const { return as<Expr>("an integer"); }
  const std::string& text() const { return as<std::string>("a string"); }
  const List& list() const { return as<List>("a list"); }
  Value* value() const { return as<Value*>("a tensor"); }
  Value* optional() const { return none() ? nullptr : value(); }
  int64_t integer() const;
  /// Any constant number.
  double real() const;
  Dims integers() const;
  Shape shape() const;
  std::vector<Value*> values() const;
  const Argument& operator[](size_t index) const;

  /// Calls `visit` on each T in it, at any depth.
  template <class T, class Visit>
  void for_each(const Visit& visit) const {
    for_each_in<T>(*this, visit);
  }
  template <class T, class Visit>
  void for_each(const Visit& visit) {
    for_each_in<T>(*this, visit);
  }

 private:
  template <class T>
  const T& as(const char* expected) const {
    const T* held = get<T>();
    if (held == nullptr) fail("expected ", expected, " as an argument");
    return *held;
  }

  template <class T, class Self, class Visit>
  static void for_each_in(Self& self, const Visit& visit) {
    if (auto* item = std::get_if<T>(&self.held_)) visit(*item);
    if (auto* list = std::get_if<List>(&self.held_)) {
      for (auto& item : *list) for_each_in<T>(item, visit);
    }
  }

  std::variant<std::monostate, bool, Expr, double, std::string, Value*, List> held_;
};

}  // namespace strop
