#include "graph/argument.h"

namespace strop {

int64_t Argument::integer() const {
  const auto constant = expr().constant();
  if (!constant) fail("expected a constant, found ", expr());
  return *constant;
}

double Argument::real() const {
  if (const auto* number = get<double>()) return *number;
  if (const auto* truth = get<bool>()) return *truth ? 1 : 0;
  return as_real(expr().evaluate({}));
}

Dims Argument::integers() const {
  Dims result;
  for (const Argument& item : list()) result.push_back(item.integer());
  return result;
}

Shape Argument::shape() const {
  Shape result;
  for (const Argument& item : list()) result.push_back(item.expr());
  return result;
}

std::vector<Value*> Argument::values() const {
  std::vector<Value*> result;
  for (const Argument& item : list()) result.push_back(item.value());
  return result;
}

const Argument& Argument::operator[](size_t index) const {
  require(index < list().size(), "expected a list of more than ", index, " items");
  return list()[index];
}

}  // namespace strop
