#include "kernels/division.h"

#include <limits>

#include "base/layout.h"

namespace strop::kernels {

Division::Division(const Problem& problem, const Team& team)
    : tiles_(problem.tiles), panels_(problem.panels), members_(team.worth(problem.cycles)) {
  if (problem.filter_bytes > 4 * problem.image_bytes) {
    // Each panel should be read from memory once, so members take runs of them, cut where need be.
    across_ = panels_;
    const auto tasks =
        static_cast<int64_t>(std::min(problem.cycles / 3000, 6.0 * static_cast<double>(members_)));
    if (members_ > 1) row_pieces_ = std::min(ceil_div(tasks, panels_), tiles_);
    return;
  }
  // A member reads its pixels and its filters. Pixels cost more, unless it keeps to those that it
  // wrote in the layer before.
  constexpr double kCyclesPerByte = 0.1;
  double best = std::numeric_limits<double>::infinity();
  for (int64_t ways = 1; ways <= std::min(members_, panels_); ++ways) {
    const int64_t down = std::min(members_ / ways, tiles_);
    const double rows = static_cast<double>(ceil_div(tiles_, down)) / static_cast<double>(tiles_);
    // Those with fewer panels take over tasks, which makes up for half of the difference.
    const double cols =
        (static_cast<double>(ceil_div(panels_, ways)) / static_cast<double>(panels_) +
         1 / static_cast<double>(ways)) /
        2;
    const double bytes =
        rows * problem.image_bytes * (ways > 1 ? 2 : 1) + cols * problem.filter_bytes;
    const double cost = rows * cols * problem.cycles + kCyclesPerByte * bytes;
    if (cost >= best) continue;
    best = cost;
    down_ = down;
    across_ = ways;
  }
  members_ = down_ * across_;

  // A task reads all of the operand that is not cut, so the larger one is.
  const int64_t pieces = Team::tasks_for(members_, problem.cycles) / members_;
  const int64_t own_tiles = tiles_ / down_;
  const int64_t own_panels = panels_ / across_;
  if (problem.filter_bytes * static_cast<double>(down_) >
      problem.image_bytes * static_cast<double>(across_)) {
    col_pieces_ = std::min(pieces, own_panels);
    row_pieces_ = std::clamp<int64_t>(own_tiles / 8, 1, pieces / col_pieces_);
  } else {
    row_pieces_ = std::clamp<int64_t>(own_tiles / 4, 1, pieces);
    col_pieces_ = std::min(pieces / row_pieces_, own_panels);
  }
}

void Division::run(const Team& team, FunctionRef<void(const Rectangle&, const Team&)> body) const {
  const int64_t pieces = row_pieces_ * col_pieces_;
  team.parallel_for(down_ * across_ * pieces, members_, [&](int64_t task, const Team& member) {
    const int64_t i = task / pieces / across_ * row_pieces_ + task % pieces / col_pieces_;
    const int64_t j = task / pieces % across_ * col_pieces_ + task % col_pieces_;
    const auto tile = [&](int64_t at) { return tiles_ * at / (down_ * row_pieces_); };
    const auto panel = [&](int64_t at) { return panels_ * at / (across_ * col_pieces_); };
    body({tile(i), tile(i + 1) - tile(i), panel(j), panel(j + 1) - panel(j)}, member);
  });
}

}  // namespace strop::kernels
