// Calls a feature transform from libtorch. Linking to strop::torch has registered it.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>

#include <iostream>

int main() try {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("strop::sigrid_hash", "");
  const at::Tensor hashes = op.typed<at::Tensor(const at::Tensor&, int64_t, int64_t)>().call(
      at::arange(4), /*salt=*/7, /*max_value=*/1000);
  for (int64_t i = 0; i < hashes.numel(); ++i) std::cout << hashes[i].item<int64_t>() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
