#include "distributed/ranks/transport.h"

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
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

#include "aten/bytes.h"
#include "base/error.h"
#include "distributed/internals.h"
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

bool is_gloo(const Backend& backend) {
  return backend->getBackendName() == c10d::GLOO_BACKEND_NAME;
}

/// For work on the host, whose result is to go `from` there `to` a device, if those differ.
Transport::Work host_work(int peer, c10::intrusive_ptr<c10d::Work> work, at::Tensor from,
                          at::Tensor to) {
  return {peer, [work = std::move(work), from = std::move(from),
                 to = std::move(to)](Milliseconds timeout) {
            require(work->wait(timeout), "it was aborted");
            if (from.is_same(to)) return;
            const Unobserved unobserved;
            const c10::InferenceMode mode(to.is_inference());
            as_bytes(to).copy_(as_bytes(from));
          }};
}

/// Its wait only holds up the current stream: with a timeout, NCCL would block the host too, and
/// its watchdog has one. The allocator must not hand the tensors' memory to that stream before.
Transport::Work device_work(int peer, c10::intrusive_ptr<c10d::Work> work,
                            std::vector<at::Tensor> tensors) {
  return {peer, [work = std::move(work), kept = std::move(tensors)](Milliseconds) {
            // There is none if it ran on the current stream.
            require(!work || work->wait(kNoTimeout), "it was aborted");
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
    std::vector<at::Tensor> batched;
    for (const auto& [peer, tensor, is_outgoing] : messages) {
      if (tensor.numel() == 0) continue;
      const Backend backend = backend_for(tensor.device().type());
      const bool is_on_host = tensor.is_cpu() || is_gloo(backend);
      // Gloo sends only from the host's memory, and NCCL knows only some of the types.
      std::vector<at::Tensor> given = {tensor.is_cpu() ? tensor : as_bytes(tensor)};
      if (is_on_host && !tensor.is_cpu())
        given[0] = is_outgoing ? given[0].cpu() : at::empty(given[0].sizes(), at::kByte);
      if (!is_on_host && !batch && backend->supportsCoalescing())
        (batch = backend)->startCoalescing();
      const int tag = tag_of(key, tensor);
      // Stands in for the work, to name the peer if this throws.
      works.push_back({peer, [](Milliseconds) {}});
      auto work = is_outgoing ? backend->send(given, peer, tag) : backend->recv(given, peer, tag);
      if (is_on_host) {
        works.back() = host_work(peer, std::move(work), given[0], is_outgoing ? given[0] : tensor);
      } else if (backend == batch) {
        batched.push_back(tensor);
      } else {
        works.back() = device_work(peer, std::move(work), std::move(given));
      }
    }
    if (batch) works.push_back(device_work(-1, batch->endCoalescing(), std::move(batched)));
  }

  Work start_sum(const at::Tensor& tensor, Milliseconds timeout) override {
    const Backend backend = backend_for(tensor.device().type());
    std::vector<at::Tensor> given = {is_gloo(backend) ? tensor.cpu() : tensor};
    c10d::AllreduceOptions options;
    options.timeout = timeout;
    auto work = backend->allreduce(given, options);
    return given[0].is_cpu() ? host_work(-1, std::move(work), given[0], tensor)
                             : device_work(-1, std::move(work), std::move(given));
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
