// The kernels of backward programs. Each is checked against the slope of its forward kernel.
#include <functional>
#include <numeric>

#include "kernels/attention_gradient.h"
#include "kernels/channel_sums.h"
#include "kernels/norm.h"
#include "kernels/norm_gradients.h"
#include "kernels/patches.h"
#include "kernels/softmax.h"
#include "kernels/targets.h"
#include "kernels/window_gradients.h"
#include "kernels/winograd.h"

namespace strop::testing {
namespace {

using namespace kernels;

double dot(const Floats& a, const Floats& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

/// `gradient` is that of grad . forward() by `x`, along a random direction.
void expect_slope(Floats& x, const Floats& gradient, const Floats& grad,
                  const std::function<Floats()>& forward) {
  constexpr float kStep = 0.01F;
  const Floats start = x;
  const Floats direction = random_floats(std::ssize(x));
  const auto at = [&](float step) {
    for (size_t i = 0; i < x.size(); ++i) x[i] = start[i] + step * direction[i];
    return dot(forward(), grad);
  };
  const double slope = (at(kStep) - at(-kStep)) / (2 * kStep);
  at(0);
  EXPECT_NEAR(dot(gradient, direction), slope, 2e-3 * std::sqrt(dot(gradient, gradient)));
}

/// Filters are filter x channel of the group x tap.
Floats convolved(const Patches& p, const Floats& in, const Floats& weights) {
  const Window& w = p.window;
  const int64_t depth = w.channels / p.groups;
  Floats out(w.pixels() * p.filters);
  for (int64_t i = 0; i < std::ssize(out); ++i) {
    const int64_t filter = i % p.filters, pixel = i / p.filters;
    for (int64_t tap = 0; tap < w.taps(); ++tap) {
      const int64_t y = w.y.position(pixel / w.x.out % w.y.out, tap / w.x.size);
      const int64_t x = w.x.position(pixel % w.x.out, tap % w.x.size);
      if (y < 0 || y >= w.y.in || x < 0 || x >= w.x.in) continue;
      const float* from = &in[((pixel / w.x.out / w.y.out * w.y.in + y) * w.x.in + x) * w.channels +
                              filter / (p.filters / p.groups) * depth];
      for (int64_t c = 0; c < depth; ++c)
        out[i] += from[c] * weights[(filter * depth + c) * w.taps() + tap];
    }
  }
  return out;
}

TEST(Gradients, OfConvolutions) {
  const Window plain{2, 18, {7, 7, 3, 1, 1, 1}, {6, 6, 3, 1, 1, 1}};
  const Window strided{2, 6, {9, 4, 3, 2, 2, 1}, {8, 4, 2, 2, 1, 0}};
  for (const Patches& p : {Patches{plain, 19, 1}, {strided, 10, 2}, {strided, 6, 6}}) {
    const Window& w = p.window;
    Floats in = random_floats(w.batch * w.y.in * w.x.in * w.channels);
    Floats weights = random_floats(p.filters * p.width() / p.groups);
    const Floats grad = random_floats(w.pixels() * p.filters);
    const auto forward = [&] { return convolved(p, in, weights); };
    Floats of_image(in.size(), NAN), of_filters(weights.size(), NAN);
    Floats workspace(p.workspace_floats());
    with_team(3, p.scratch_bytes(), [&](const Team& team) {
      p.image_gradient(grad.data(), weights.data(), workspace.data(), of_image.data(), team);
      p.filter_gradient(grad.data(), in.data(), workspace.data(), of_filters.data(), team);
    });
    expect_slope(in, of_image, grad, forward);
    expect_slope(weights, of_filters, grad, forward);

    on_every_target([&] {
      for (const int64_t patch : p.groups == 1 ? Dims{2, 4} : Dims{}) {
        const Winograd method{w, p.filters, patch};
        Floats found(weights.size(), NAN), room(method.gradient_workspace_floats());
        with_team(3, method.gradient_scratch_bytes(), [&](const Team& team) {
          EXPECT_TRUE(
              method.filter_gradient(grad.data(), in.data(), room.data(), found.data(), team));
        });
        expect_close(found, {of_filters.begin(), of_filters.end()}, 1e-4);
      }
      if (p.groups != w.channels) return;
      Floats by_tap(weights.size()), found(in.size(), NAN);
      for (int64_t i = 0; i < std::ssize(weights); ++i)
        by_tap[i % w.taps() * w.channels + i / w.taps()] = weights[i];
      depthwise_image_gradient(w, grad.data(), by_tap.data(), found.data(), Team());
      expect_close(found, {of_image.begin(), of_image.end()});
    });
  }
}

TEST(Gradients, OfPooling) {
  const Window w{2, 19, {7, 4, 3, 2, 1, 1}, {6, 3, 3, 2, 1, 1}};
  Floats in = random_floats(w.batch * w.y.in * w.x.in * w.channels);
  const Floats grad = random_floats(w.pixels() * w.channels);
  on_every_target([&] {
    Floats out(grad.size()), found(in.size(), NAN);
    average_pool_gradient(w, false, grad.data(), found.data(), Team());
    expect_slope(in, found, grad, [&] {
      average_pool(w, false, in.data(), out.data(), Team());
      return out;
    });
    // A maximum is linear in what it has chosen.
    std::vector<int32_t> places(grad.size());
    max_pool_with_places(w, in.data(), out.data(), places.data(), Team());
    max_pool_gradient(w, grad.data(), places.data(), found.data(), Team());
    EXPECT_NEAR(dot(found, in), dot(grad, out), 1e-4);
  });
}

TEST(Gradients, OfNormsAndSoftmax) {
  constexpr int64_t kRows = 5, kCols = 37;
  Floats x = random_floats(kRows * kCols), weight = random_floats(kCols);
  const Floats grad = random_floats(kRows * kCols);
  on_every_target([&] {
    Floats y(x.size()), means(kRows), factors(kRows), found(x.size()), partials(2 * kCols);
    const auto normed = [&] {
      normalise({kRows, kCols, 1e-5F, true, x.data(), nullptr, weight.data(), nullptr, y.data(),
                 nullptr, means.data(), factors.data()},
                Team());
      return y;
    };
    normed();
    norm_gradient({{kRows, kCols},
                   grad.data(),
                   x.data(),
                   means.data(),
                   factors.data(),
                   weight.data(),
                   found.data(),
                   partials.data()},
                  Team());
    expect_slope(x, found, grad, normed);
    expect_slope(weight, {partials.begin(), partials.begin() + kCols}, grad, normed);
    for (const Softmax kind : {Softmax::plain, Softmax::logarithm}) {
      const auto softened = [&] {
        softmax(kind, x.data(), kRows, kCols, y.data(), Team());
        return y;
      };
      softened();
      softmax_gradient(kind == Softmax::logarithm, grad.data(), y.data(), kRows, kCols,
                       found.data(), Team());
      expect_slope(x, found, grad, softened);
    }
  });
}

TEST(Gradients, OfAttentionWithDropoutAndSharedKeys) {
  constexpr int64_t kQueries = 21, kKeys = 53, kDepth = 10;
  Floats q = random_floats(2 * kQueries * kDepth), k = random_floats(kKeys * kDepth);
  Floats v = random_floats(kKeys * kDepth);
  const Floats grad = random_floats(std::ssize(q));
  const auto heads = [](const Floats& x) {
    return Heads{{x.data(), kDepth, 1}, 0, kQueries * kDepth};
  };
  on_every_target([&] {
    for (const bool causal : {false, true}) {
      Floats out(q.size()), shifts(2 * kQueries), factors(2 * kQueries);
      const Attention p{1,
                        2,
                        1,
                        kQueries,
                        kKeys,
                        kDepth,
                        kDepth,
                        0.7F,
                        causal,
                        true,
                        heads(q),
                        heads(k),
                        heads(v),
                        {},
                        heads(out),
                        Dropout(5, 0.25),
                        shifts.data(),
                        factors.data()};
      const auto forward = [&] {
        with_team(1, attention_scratch_bytes(p), [&](const Team& team) { attend(p, team); });
        return out;
      };
      forward();
      Floats of_q(q.size(), NAN), of_k(k.size(), NAN), of_v(v.size(), NAN);
      with_team(2, attention_gradient_scratch_bytes(kDepth, kDepth, 2 * kQueries),
                [&](const Team& team) {
                  attention_gradient({p, heads(grad), heads(of_q), heads(of_k), heads(of_v)}, team);
                });
      expect_slope(q, of_q, grad, forward);
      expect_slope(k, of_k, grad, forward);
      expect_slope(v, of_v, grad, forward);
    }
  });
}

TEST(Dropout, AFactorDependsOnItsNumberAlone) {
  const Dropout dropout(7, 0.2);
  Floats all(1000);
  dropout.fill(0, 1000, all.data());
  EXPECT_NEAR(std::accumulate(all.begin(), all.end(), 0.0), 1000, 60);
  on_every_target([&] {
    Floats some(101);
    dropout.fill(13, 101, some.data());
    EXPECT_EQ(some, Floats(all.begin() + 13, all.begin() + 114));
  });
}

}  // namespace
}  // namespace strop::testing
