#pragma once

#include "distributed/uneven/ledger.h"

namespace strop::distributed {

/// A loop in which ranks have unequal numbers of batches.
///
/// A rank that has run out is idle: it answers the others' requests, with its slices and with no
/// gradients of its own, until all are. What the loop does to slices, it must do to its own. For
/// that the others give orders, which are texts that only the caller understands.
class Join {
 public:
  /// All ranks make it, from the same models.
  explicit Join(std::vector<std::shared_ptr<DataParallel>> models);
  Join(const Join&) = delete;
  Join& operator=(const Join&) = delete;
  ~Join() { close(); }

  /// Comes before the thing that it tells the idle ranks to do.
  void order(const std::string& text);
  /// And this comes after it, on all ranks.
  void note_order_done();

  /// For a rank that has run out: gives the next order, or nothing once all ranks have.
  std::optional<std::string> stand_in();
  /// Then brings the models into step. If some rank has missed a backward pass, it gives one that
  /// has missed nothing.
  std::optional<int> finish();
  /// Lets go of the models, also after an error.
  void close();

 private:
  friend class DataParallel;

  void begin_pass(int model, bool is_shared, int early);
  void end_pass(int model);
  /// Gives the first rank that is not behind, or -1 if none is behind.
  int call_roll(const std::string& what);
  /// Those that are behind clear the gradients that `leader` has cleared. Any other change is an
  /// error, unless they `may_copy` its gradients.
  void catch_up(int model, int leader, bool may_copy);
  std::string settle_order(const std::string& text);

  std::vector<std::shared_ptr<DataParallel>> models_;
  std::vector<Ledger> ledgers_;   // By model.
  std::vector<bool> has_missed_;  // By model: whether some rank was idle in a backward pass.
  std::shared_ptr<Group> group_;
  bool is_behind_ = false;      // This rank has stood in for something.
  bool is_any_behind_ = false;  // As far as it knows.
};

}  // namespace strop::distributed
