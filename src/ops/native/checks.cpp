#include "ops/native/checks.h"

#include "ops/definitions.h"

namespace strop {

std::string complaint_of(const Node& check, std::span<const Number> symbols) {
  const Argument* found = check.find("found");
  if (found == nullptr || found->none()) return check["message"].text();
  return str(check["message"].text(), ", got ", as_integer(found->expr().evaluate(symbols)));
}

namespace ops {
namespace {

/// check(condition, message): fails unless the condition, which may be on late symbols, holds. The
/// optional argument found is the size that the message is about.
void check(Planning& p, const Node& node) {
  p.emit(
      [&node, condition = node["condition"].expr()](const Call& call) {
        require(call.late != nullptr, node["message"].text());
        if (as_real(condition.evaluate(call.late->symbols())) == 0)
          fail(complaint_of(node, call.late->symbols()));
      },
      10);
}

}  // namespace

Definitions checks() {
  return {{.schema = "check(number condition, str message, [number? found])",
           .plan = check,
           .takes_loose = always}};
}

}  // namespace ops
}  // namespace strop
