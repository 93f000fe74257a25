#include "ops/conv_method.h"

#include <array>
#include <bit>

#include "kernels/conv.h"
#include "kernels/depthwise.h"
#include "kernels/instructions.h"
#include "kernels/winograd.h"

namespace strop {
namespace {

bool has_narrow_groups(const Dims& filters, int64_t groups) {
  return groups > 1 && filters[0] / groups == filters[1] && filters[1] <= kernels::kWidestGroup &&
         std::has_single_bit(static_cast<uint64_t>(filters[1]));
}

}  // namespace

ConvMethod ConvMethod::named(const std::string& name, const Dims& filters, int64_t groups) {
  require(filters.size() == 4 && groups > 0 && filters[0] % groups == 0, "filters of ", filters,
          " do not form ", groups, " groups");
  require(name != "patches" || groups == 1, "patches take one group");
  if (name == "gemm" || name == "patches") return {name, 0};
  if (name == "depthwise") return {name, product(filters)};
  if (name == "grouped") {
    require(has_narrow_groups(filters, groups), "filters of ", filters, " have no narrow groups");
    return {name, product(filters)};
  }
  if (const int64_t patch = ConvMethod{name, 0}.patch()) {
    require(filters[2] == 3 && filters[3] == 3, name, " takes 3x3 filters");
    return {name, product(std::array{groups, kernels::Winograd::packed_floats(
                                                 patch, filters[1], filters[0] / groups)})};
  }
  require(name == "direct", "there is no method ", name);
  // Prefetching runs up to a panel ahead of the last one.
  const int64_t depth = filters[1] * filters[2] * filters[3];
  return {name, groups * kernels::packed_floats(depth, filters[0] / groups) + 48 * depth};
}

// Rounded to bfloat16, Winograd's transforms would lose too much, so it stays in float32. Its
// larger squares reach 2 to 2.6 times the FMA's peak, and dot products of vectors at most twice.
bool ConvMethod::yields_to_pairs() const {
  const kernels::Instructions& unit = kernels::instructions();
  return !slides() && (unit.tiles != nullptr || (unit.pair_dots && patch() != 4));
}

void ConvMethod::check(const kernels::Window& window) const {
  for (const kernels::Slide& slide : {window.y, window.x}) {
    require(patch() == 0 || (slide.stride == 1 && slide.dilation == 1), name,
            " takes a stride and a dilation of 1");
    require(name != "gemm" || slide.padding == 0, "gemm takes no padding");
  }
}

ConvMethod ConvMethod::choose(const Dims& filters, const Dims& stride, const Dims& dilation,
                              const Dims& padding, int64_t groups, int64_t pixels, bool repacks) {
  const Dims size(filters.begin() + 2, filters.end());
  const Dims ones{1, 1};
  std::string name = "direct";
  if (groups == 1 && size == ones && padding == Dims{0, 0}) {
    name = "gemm";
  } else if (groups > 1 && groups == filters[0] && filters[1] == 1) {
    name = "depthwise";
  } else if (has_narrow_groups(filters, groups)) {
    name = "grouped";
  } else if ((groups == 1 || !repacks) && size == Dims{3, 3} && stride == ones &&
             dilation == ones && std::min(filters[0] / groups, filters[1]) >= 16 &&
             pixels >= (repacks ? 144 : 36)) {
    // The larger squares need four times the weights, which a small image cannot pay for.
    name = pixels >= (repacks ? 400 : 144) ? "winograd4" : "winograd2";
  } else if (repacks && groups == 1 && pixels <= 8 * filters[0]) {
    name = "patches";
  }
  return named(name, filters, groups);
}

}  // namespace strop
