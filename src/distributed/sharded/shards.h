#pragma once

#include "distributed/sharded/flat.h"
#include "distributed/sharded/reduction.h"
#include "distributed/sharded/tape.h"
#include "distributed/sharded/units.h"

namespace strop::distributed {

/// Every rank has a slice of the model. A unit is gathered for its calls, and again for the
/// autograd nodes that those made, while the unit that comes next is already on its way.
///
/// The ranks begin a backward pass by telling each other which stretches of the `Tape` their graphs
/// pass through, and which gradients they will give. All then walk the union, so they make the same
/// exchanges in the same order even where their graphs differ.
class Shards final : public DataParallel {
 public:
  /// Then `fill` each parameter, and `adopt` them. Until then, none has changed.
  Shards(std::shared_ptr<Group> group, const std::vector<Parameter>& parameters,
         const std::vector<Unit>& units, c10::Device device, bool keep_gathered);
  /// With rank 0's values.
  void fill(int parameter, const at::Tensor& whole);
  void adopt();

  const Member& member(int parameter) const { return *members_.at(parameter); }

  void enter(int unit) override;
  void leave(int unit) override;
  void watch(const at::Tensor& result) override;
  bool is_in_pass() const override { return !passes_.empty(); }
  void before_node(Moment moment, bool insists) override;
  /// Whether this result of the current call would lose its memory when the call ends.
  bool is_gathered(const at::Tensor& result) const;
  /// Whether there are gradients that `sends` has kept from the slices, and that `zero_grad`
  /// has not cleared since. Those that it has are dropped.
  bool holds_back();

  /// Whose changes to pinned parameters go into the slices.
  enum class Keep : uint8_t { nothing, own, rank_zero };
  /// Makes these parameters whole. A call that uses only pinned ones involves no other rank.
  void pin(const std::vector<int>& parameters, const std::string& what);
  void unpin(const std::vector<int>& parameters, const std::string& what, Keep keep);

 private:
  /// What one unit holds.
  struct Holding {
    std::deque<Flat> flats;
    std::vector<int> parameters;
    std::vector<int> uses;   // Parameters.
    std::vector<int> needs;  // The units that hold those, and this one.
    int users = 0;           // Calls and passes for which it is shown.
    bool has_memory = false;
    bool is_current = false;  // The buffers have the slices' values, or soon will.
    bool overlaps = true;     // Its exchanges go on while another unit computes.
    int successor = -1;       // The unit that was called after it, last time.
  };
  struct Call {
    int unit;
    bool gathers;
    bool is_taped;
  };
  struct Pass {
    int id;
    bool sends;
    std::vector<std::pair<int64_t, const std::vector<int>*>> steps;  // Stretches, latest first.
    std::vector<size_t> last_step;                                   // By unit.
    std::vector<std::string> expected;  // By rank and parameter: whether a gradient will come.
    size_t step = 0;
    bool is_inside = false;  // The step's units are shown.
  };

  // Units' memory.
  void plan_memory(c10::Device device);
  void fetch(int unit);
  void forget_if_stale(int unit);
  /// Whether no rank has found it stale.
  bool agree_on_freshness(int unit, bool is_fresh);
  void acquire(const std::vector<int>& units);
  void release(const std::vector<int>& units);
  void free(int unit);
  void record();

  // Backward passes, in shards_backward.cpp.
  Pass* pass_for(bool insists);
  void advance(Pass& pass, int64_t stretch);
  void step_in(Pass& pass);
  void step_out(Pass& pass);
  void take_gradient(int parameter, const at::Tensor& gradient);
  /// Gives what each rank has told.
  std::vector<std::string> begin_pass(bool is_outermost, bool is_sending, bool is_idle,
                                      const std::string& stretches);
  void reduce(int unit, const std::vector<std::string>& senders);
  void advance_reductions();
  void end_pass(bool is_sending);
  void finish(Pass& pass);
  void abandon(Pass& pass);

  // For a `Join`, in shards_idle.cpp.
  bool is_sharded() const override { return true; }
  void stand_in(const Request& request) override;
  void rejoin(int last, bool has_trained) override;

  bool keep_gathered_;
  std::deque<Holding> holdings_;
  std::vector<Member*> members_;                 // By parameter.
  std::vector<GradientMemory> gradient_memory_;  // By parameter, if there is room to keep it.
  Tape tape_;
  std::vector<Call> calls_;                    // In progress.
  int previous_ = -1;                          // The unit that was called last.
  int last_ = -1;                              // The same, when the root's previous call ended.
  int prefetched_ = -1;                        // For the call that is expected next.
  std::vector<std::shared_ptr<Pass>> passes_;  // A reentrant checkpoint nests them.
  int foreign_pass_ = -1;                      // One that has nothing to do with this model.
  std::deque<Reduction> reductions_;           // The oldest first.
  std::vector<bool> is_held_back_;  // By parameter, on any rank, in the passes in progress.
  std::vector<std::vector<std::string>> idle_passes_;  // What was `expected` in the others' passes.
};

}  // namespace strop::distributed
