// Holds a conversation with a file from `strop.export(..., generate=True)`. Each argument after
// the file is one turn's ids, and each answer is streamed as a line of ids.
#include <strop/engine.h>

#include <iostream>
#include <iterator>
#include <sstream>

using namespace strop::engine;

int main(int argc, char** argv) try {
  if (argc < 3) throw std::invalid_argument("usage: generate MODEL.safetensors '464 1266 835' ...");
  const Generator generator = Generator::open(argv[1]);
  GenerationSettings settings = generator.settings();
  settings.max_new_tokens = 12;

  Conversation conversation = generator.start();
  for (int turn = 2; turn < argc; ++turn) {
    std::istringstream words(argv[turn]);
    const std::vector<int64_t> ids(std::istream_iterator<int64_t>(words), {});
    conversation.generate(ids, settings, [](int64_t id) {
      return (std::cout << id << ' ').flush().good();  // False would cancel.
    });
    std::cout << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
