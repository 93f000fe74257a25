#include "distributed/ranks/transport.h"

#include <sched.h>

#include <filesystem>
#include <fstream>
#include <random>
#include <thread>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/error.h"
#include "distributed/launch.h"

namespace strop::distributed {
namespace {

using Backend = c10::intrusive_ptr<c10d::Backend>;
using Store = c10::intrusive_ptr<c10d::Store>;
using WeakGroup = c10::weak_intrusive_ptr<c10d::ProcessGroup>;

/// Gloo ends the process if a message is longer than its buffer, so such a pair must never match.
/// Users' own tags are small.
int tag_of(uint64_t key, const at::Tensor& tensor) {
  return static_cast<int>(((key * 0x100000001b3U + tensor.nbytes()) * 0x9e3779b97f4a7c15U) >> 34U |
                          1U << 30U);
}

Transport::Work work_of(int peer, c10::intrusive_ptr<c10d::Work> work, bool takes_timeout) {
  // With a timeout, NCCL would block the host as well as the stream. Its watchdog has one.
  return {peer, [work = std::move(work), takes_timeout](Milliseconds timeout) {
            require(work->wait(takes_timeout ? timeout : kNoTimeout), "it was aborted");
          }};
}

/// Gloo's socket thread spins while a sender holds a connection's lock. Where the cores are busy,
/// its waking takes the core from that very sender, and it then spins for a whole time slice. Under
/// the batch policy it has the same share of the processor, but waking preempts nothing.
void keep_gloo_from_preempting() {
  std::error_code ignored;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task", ignored)) {
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    const int thread = std::stoi(task.path().filename().string());
    const sched_param none{};
    if (name == "gloo_tcp_loop" && sched_getscheduler(thread) == SCHED_OTHER)
      sched_setscheduler(thread, SCHED_BATCH, &none);
  }
}

class OnBackends : public Transport {
 public:
  OnBackends(int rank, int size) : rank_(rank), size_(size) { keep_gloo_from_preempting(); }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void start(std::span<const Message> messages, uint64_t key, std::vector<Work>& works) override {
    Backend batch;  // NCCL's sends and receives deadlock unless they start together.
    for (const Message& message : messages) {
      if (message.tensor.numel() == 0) continue;
      const bool is_cpu = message.tensor.is_cpu();
      const Backend backend = backend_for(message.tensor.device().type());
      require(is_cpu || backend->getBackendName() != c10d::GLOO_BACKEND_NAME,
              "gloo cannot send tensors that are on ", message.tensor.device());
      if (!is_cpu && !batch && backend->supportsCoalescing()) (batch = backend)->startCoalescing();
      std::vector<at::Tensor> tensors = {message.tensor};
      const int tag = tag_of(key, message.tensor);
      // Stands in for the work, to name the peer if this throws.
      works.push_back({message.peer, [](Milliseconds) {}});
      auto work = message.is_outgoing ? backend->send(tensors, message.peer, tag)
                                      : backend->recv(tensors, message.peer, tag);
      if (backend != batch) works.back() = work_of(message.peer, std::move(work), is_cpu);
    }
    if (batch) works.push_back(work_of(-1, batch->endCoalescing(), false));
  }

  Work start_sum(const at::Tensor& tensor, Milliseconds timeout) override {
    std::vector<at::Tensor> tensors = {tensor};
    c10d::AllreduceOptions options;
    options.timeout = timeout;
    return work_of(-1, backend_for(tensor.device().type())->allreduce(tensors, options),
                   tensor.is_cpu());
  }

 private:
  virtual Backend backend_for(c10::DeviceType device) const = 0;

  int rank_;
  int size_;
};

class Named final : public OnBackends {
 public:
  Named(const c10::intrusive_ptr<c10d::ProcessGroup>& data,
        const c10::intrusive_ptr<c10d::ProcessGroup>& control)
      : OnBackends(data->getRank(), data->getSize()), data_(data), control_(control) {}

  bool is_open() const override { return !data_.expired() && !control_.expired(); }

 private:
  Backend backend_for(c10::DeviceType device) const override {
    const auto group = (device == c10::kCPU ? control_ : data_).lock();
    require(group.defined(), "the process group has been destroyed");
    return group->getBackend(device);
  }

  WeakGroup data_;
  WeakGroup control_;
};

class Joined final : public OnBackends {
 public:
  explicit Joined(const Backend& gloo)
      : OnBackends(gloo->getRank(), gloo->getSize()), gloo_(gloo) {}

  bool is_open() const override { return true; }

 private:
  Backend backend_for(c10::DeviceType /*device*/) const override { return gloo_; }

  Backend gloo_;
};

Store tcp_store(bool is_server, Milliseconds timeout) {
  c10d::TCPStoreOptions options;
  options.port = number_in("MASTER_PORT");
  options.isServer = is_server;
  options.waitWorkers = false;
  options.timeout = timeout;
  require(!variable("MASTER_ADDR").empty(), "MASTER_ADDR is not set");
  return c10::make_intrusive<c10d::TCPStore>(variable("MASTER_ADDR"), options);
}

/// Any key may be left from an earlier attempt, except one with a new random word in it.
std::string agree_on_name(c10d::Store& store, Milliseconds timeout) {
  std::random_device random;
  std::string word = str("strop/", random(), "-", random());
  if (const int rank = number_in("RANK"); rank > 0) {
    store.set(str("strop/asks/", rank), word);
    std::string name = store.get_to_str(word);
    store.set(str(name, "/heard/", rank), word);
    return name;
  }
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  for (int rank = 1; rank < number_in("WORLD_SIZE"); ++rank) {
    while (!store.check({str(word, "/heard/", rank)})) {
      require(std::chrono::steady_clock::now() < deadline, "rank ", rank, " did not come in time");
      if (const std::string key = str("strop/asks/", rank); store.check({key}))
        store.set(store.get_to_str(key), word);
      std::this_thread::sleep_for(Milliseconds(2));
    }
  }
  return word;
}

}  // namespace

std::unique_ptr<Transport> Transport::named(const std::string& data, const std::string& control) {
  return std::make_unique<Named>(c10d::resolve_process_group(data),
                                 c10d::resolve_process_group(control));
}

std::unique_ptr<Transport> Transport::join(Milliseconds timeout) {
  const int rank = number_in("RANK");
  const int size = number_in("WORLD_SIZE");
  require(rank < size, "RANK is ", rank, ", and WORLD_SIZE only ", size);
  prepare_to_join();
  Store store;
  if (const std::string file = store_file(); !file.empty()) {
    store = c10::make_intrusive<c10d::FileStore>(file, size);
    store->setTimeout(timeout);
  } else {
    store = tcp_store(rank == 0 && variable("TORCHELASTIC_USE_AGENT_STORE") != "True", timeout);
    store = c10::make_intrusive<c10d::PrefixStore>(agree_on_name(*store, timeout), store);
  }
  auto joined = std::make_unique<Joined>(c10::make_intrusive<c10d::ProcessGroupGloo>(
      store, rank, size, c10d::ProcessGroupGloo::Options::create_default(timeout)));
  note_joined();
  return joined;
}

std::string attempt_name(Milliseconds timeout) {
  return agree_on_name(*tcp_store(false, timeout), timeout);
}

}  // namespace strop::distributed
