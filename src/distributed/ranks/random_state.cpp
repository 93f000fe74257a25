#include "distributed/ranks/random_state.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/ops/empty.h>

#include <nlohmann/json.hpp>

#include "store/header.h"

namespace strop::distributed {
namespace {

constexpr std::string_view kHexDigits = "0123456789abcdef";

std::string hex_of(const at::Tensor& bytes) {
  std::string hex;
  for (const uint8_t byte : std::span(bytes.const_data_ptr<uint8_t>(), bytes.numel()))
    hex += {kHexDigits[byte / 16], kHexDigits[byte % 16]};
  return hex;
}

at::Tensor bytes_of_hex(const std::string& hex) {
  require(hex.size() % 2 == 0 && hex.find_first_not_of(kHexDigits) == std::string::npos,
          "expected hex digits");
  at::Tensor bytes = at::empty({std::ssize(hex) / 2}, at::kByte);
  for (int64_t i = 0; i < bytes.numel(); ++i)
    bytes.mutable_data_ptr<uint8_t>()[i] =
        16 * kHexDigits.find(hex[2 * i]) + kHexDigits.find(hex[2 * i + 1]);
  return bytes;
}

}  // namespace

std::string describe_random_state(Group& group, const std::string& others) {
  nlohmann::json own = nlohmann::json::parse(others);
  own["torch"] = hex_of(at::detail::getDefaultCPUGenerator().get_state());
  std::string text;
  for (const std::string& each : group.all_gather("saving a checkpoint", own.dump()))
    text += (text.empty() ? "[" : ",") + each;
  return text + "]";
}

RandomState::RandomState(const std::string& text, int rank) {
  try {
    nlohmann::json ranks = nlohmann::json::parse(text, [](int depth, auto, auto&) {
      require(depth < 16, "it is nested too deeply");
      return true;
    });
    require(ranks.is_array() && !ranks.empty(), "it has no rank");
    const auto differs = [&](const auto& each) { return each.at("torch") != ranks[0].at("torch"); };
    if (rank >= std::ssize(ranks) && std::ranges::any_of(ranks, differs)) {
      const std::string key = str(rank, " ", text);
      new_seed = store::checksum(std::as_bytes(std::span(key)));
    }
    nlohmann::json& own = ranks[rank % ranks.size()];
    bytes_ = bytes_of_hex(own.at("torch"));
    at::detail::createCPUGenerator().set_state(bytes_);  // It throws if that is no such state.
    own.erase("torch");
    others = own.dump();
  } catch (const c10::Error& error) {
    fail("its random state is not valid: ", error.msg());
  } catch (const std::exception& error) {
    fail("its random state is not valid: ", error.what());
  }
}

void RandomState::restore() const {
  at::Generator(at::detail::getDefaultCPUGenerator()).set_state(bytes_);
  if (new_seed) at::manual_seed(*new_seed);
}

}  // namespace strop::distributed
