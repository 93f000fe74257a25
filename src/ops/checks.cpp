#include "ops/definitions.h"

namespace strop::ops {
namespace {

/// check(condition, message): fails unless the condition, which may be on late symbols, holds.
void check(Planning& p, const Node& node) {
  p.emit(
      [condition = node["condition"].expr(), message = node["message"].text()](const Call& call) {
        require(call.late != nullptr && as_real(condition.evaluate(call.late->symbols())) != 0,
                message);
      },
      10);
}

}  // namespace

Definitions checks() { return {{"check", {check}}}; }

}  // namespace strop::ops
