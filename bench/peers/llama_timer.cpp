// Drives llama.cpp for bench/peers/llama_cpp.py.
//
//   llama_timer SOURCE TARGET FORMAT   stores every matrix in bf16, int8 (Q8_0) or int4 (Q4_0)
//   llama_timer MODEL THREADS          reads lines of "SEQUENCES PROMPT NEW FLASH_ATTENTION", and
//                                      answers each with the seconds to the first and last token
#include <llama.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <numeric>
#include <string>
#include <vector>

namespace {

struct Work {
  int sequences, prompt, fresh;
  bool has_flash_attention;
};

/// Adds `length` tokens to each sequence, from position `at` on.
bool decode(llama_context* context, std::vector<llama_token>& tokens, int sequences, int at) {
  const int count = static_cast<int>(tokens.size());
  const int length = count / sequences;
  std::vector<llama_pos> positions(count);
  std::vector<int32_t> ones(count, 1);
  std::vector<llama_seq_id> ids(sequences);
  std::iota(ids.begin(), ids.end(), 0);
  std::vector<llama_seq_id*> owners(count);
  std::vector<int8_t> is_last(count);
  for (int i = 0; i < count; ++i) {
    positions[i] = at + i % length;
    owners[i] = &ids[i / length];
    is_last[i] = i % length == length - 1;
  }
  if (llama_decode(context, {count, tokens.data(), nullptr, positions.data(), ones.data(),
                             owners.data(), is_last.data()}) != 0)
    return false;
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
  tokens.resize(sequences);
  for (int s = 0; s < sequences; ++s) {
    const float* logits = llama_get_logits_ith(context, (s + 1) * length - 1);
    tokens[s] = static_cast<llama_token>(std::max_element(logits, logits + vocabulary) - logits);
  }
  return true;
}

/// A short run first touches the context's memory.
bool time_work(llama_model* model, int threads, const Work& work) {
  llama_context_params options = llama_context_default_params();
  options.n_seq_max = work.sequences;
  options.n_ctx = work.sequences * (work.prompt + work.fresh);
  options.n_batch = options.n_ctx;
  options.n_threads = options.n_threads_batch = threads;
  options.flash_attn_type =
      work.has_flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  llama_context* context = llama_init_from_model(model, options);
  if (context == nullptr) return false;
  std::vector<double> times;
  for (const auto [prompt, fresh] : {std::pair(std::min(work.prompt, 512 / work.sequences), 2),
                                     std::pair(work.prompt, work.fresh)}) {
    llama_memory_clear(llama_get_memory(context), false);
    std::vector<llama_token> tokens(work.sequences * prompt);
    std::iota(tokens.begin(), tokens.end(), 100);
    times.clear();
    const auto start = std::chrono::steady_clock::now();
    for (int step = 0; step < fresh; ++step) {
      if (!decode(context, tokens, work.sequences, step == 0 ? 0 : prompt + step - 1)) return false;
      times.push_back(
          std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
  }
  llama_free(context);
  std::cout << times.front() << ' ' << times.back() << std::endl;
  return true;
}

}  // namespace

int main(int count, char** words) {
  llama_log_set(
      [](ggml_log_level level, const char* text, void*) {
        if (level == GGML_LOG_LEVEL_ERROR) std::cerr << text;
      },
      nullptr);
  llama_backend_init();
  if (count == 4) {
    const std::string format = words[3];
    llama_model_quantize_params options = llama_model_quantize_default_params();
    options.pure = true;
    options.ftype = format == "int4"   ? LLAMA_FTYPE_MOSTLY_Q4_0
                    : format == "int8" ? LLAMA_FTYPE_MOSTLY_Q8_0
                                       : LLAMA_FTYPE_MOSTLY_BF16;
    return static_cast<int>(llama_model_quantize(words[1], words[2], &options));
  }
  llama_model* model =
      count == 3 ? llama_model_load_from_file(words[1], llama_model_default_params()) : nullptr;
  if (model == nullptr) return 1;
  for (Work work{};
       std::cin >> work.sequences >> work.prompt >> work.fresh >> work.has_flash_attention;) {
    if (!time_work(model, std::stoi(words[2]), work)) return 1;
  }
}
