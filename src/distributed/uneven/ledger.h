#pragma once

#include <optional>

#include "distributed/data_parallel.h"

namespace strop::distributed {

/// Finds what a loop has done to a model between two of the things that an idle rank takes part in.
///
/// Clearing gradients can be done again on that rank. Any other change cannot, and is reported.
class Ledger {
 public:
  /// The parameters must outlive it. Their own values matter only if they are slices.
  Ledger(const std::vector<Parameter>& parameters, bool are_slices);

  /// Remembers how things are. Only `with_checksums` are writes through `.data` seen afterwards.
  void mark(bool with_checksums);
  /// Adds what has happened since the mark. It leaves out the parameter `early`.
  void look(int early = -1);
  /// For `follow` on other ranks.
  std::string entries() const;
  /// The first tensor that was changed and not just cleared, in words; or nothing.
  const std::string& changed() const { return changed_; }
  /// Clears what the rank that wrote these has cleared since this one last looked.
  void follow(const std::string& entries) const;
  /// Once the ranks agree.
  void start_afresh();

 private:
  struct Mark {
    const void* gradient = nullptr;
    int64_t version = 0;
    bool has_values = false;  // Any but zeros.
    std::optional<uint32_t> gradient_sum;
    std::optional<uint32_t> parameter_sum;
  };
  enum class Fate : uint8_t { unknown, kept, cleared, changed };

  Fate fate_of(size_t parameter) const;

  const std::vector<Parameter>* parameters_;
  bool are_slices_;
  std::vector<Mark> marks_;
  int32_t looks_ = 0;
  // By parameter, the latest look that found it cleared; negative if to zeros, and not to none.
  std::vector<int32_t> cleared_at_;
  std::string changed_;
};

}  // namespace strop::distributed
