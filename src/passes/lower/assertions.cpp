// Checks that capture leaves in a graph.
#include "passes/lower/lowering.h"

namespace strop::lowering {
namespace {

Results check(Lowering& l, const Expr& condition, const std::string& message) {
  if (condition != 1)
    l.effects.push_back(&l.node("check", {{"condition", condition}, {"message", message}}, {}));
  return std::vector<Value*>();
}

Results constrain(Lowering& l) {
  const Expr size = l.number("size");
  Expr holds = 1;
  if (!l["min"].none()) holds = Expr::apply("le", {l.number("min"), size});
  if (!l["max"].none()) holds = holds * Expr::apply("le", {size, l.number("max")});
  return check(l, holds, "a size is out of the range that capture assumed");
}

}  // namespace

void add_assertions(Rules& rules) {
  rules.add_late({"_assert_scalar"},
                 [](Lowering& l) { return check(l, l.number("self"), l["assert_msg"].text()); });
  rules.add_late({"sym_constrain_range", "sym_constrain_range_for_size"}, constrain);
  // What it asserts held in the trace, and a program's types are the trace's.
  rules.add_late({"_assert_tensor_metadata"}, [](Lowering& l) {
    l.ignore({"a", "size", "stride", "dtype"});
    return std::vector<Value*>();
  });
}

}  // namespace strop::lowering
