// What captures need to outlive the process, and to run beside requests.
#include <pybind11/stl.h>

#include <atomic>
#include <chrono>
#include <ctime>
#include <thread>

#include "python/bindings.h"
#include "store/cache_folder.h"

namespace strop {
namespace {

namespace py = pybind11;
using namespace std::chrono_literals;

/// Makes a thread that runs only Python give way to the others.
///
/// An eager model lets go of the GIL in every op, and Python would take 5 ms to give it back each
/// time. So a paced thread works in slices, and rests after each: four times as long as it worked,
/// if other threads have been running. Shorter slices cost those more, in waking their pools.
class Pace {
 public:
  static int on_event(PyObject*, PyFrameObject*, int, PyObject*) {
    thread_local Pace pace;
    constexpr unsigned kEventsPerLook = 32;
    if (++pace.events_ % kEventsPerLook != 0 || Clock::now() < pace.slice_end_) return 0;
    if (must_stop) {
      PyEval_SetProfile(nullptr, nullptr);
      PyErr_SetNone(PyExc_SystemExit);
      return -1;
    }
    pace.rest();
    return 0;
  }

  static inline std::atomic<bool> must_stop{false};

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kSlice{3};

  static std::chrono::nanoseconds time_of_others() {
    const auto read = [](clockid_t clock) {
      timespec time{};
      clock_gettime(clock, &time);
      return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
    };
    const auto own = read(CLOCK_THREAD_CPUTIME_ID);
    return read(CLOCK_PROCESS_CPUTIME_ID) - own;
  }

  void rest() {
    const py::gil_scoped_release release;
    const auto before = std::exchange(others_, time_of_others());
    if (others_ - before > 10us) busy_until_ = Clock::now() + 20ms;
    const bool is_busy = Clock::now() < busy_until_;
    const auto worked = std::min<Clock::duration>(Clock::now() - slice_end_ + kSlice, 8 * kSlice);
    std::this_thread::sleep_for(is_busy ? 4 * worked : 20us);
    slice_end_ = Clock::now() + kSlice;
  }

  unsigned events_ = 0;
  Clock::time_point slice_end_;
  Clock::time_point busy_until_;
  std::chrono::nanoseconds others_{};
};

}  // namespace

void bind_capturing(py::module_& module) {
  using store::CacheFolder;
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<CacheFolder>(module, "CacheFolder")
      .def_static("of_user", &CacheFolder::of_user)
      .def("names", &CacheFolder::names, without_gil)
      .def("read",
           [](const CacheFolder& self, const std::string& name) -> std::optional<py::bytes> {
             const auto contents = self.read(name);
             if (!contents) return std::nullopt;
             return py::bytes(*contents);
           })
      .def("note_use", &CacheFolder::note_use)
      .def("write", &CacheFolder::write, without_gil);

  module.def("pace_this_thread", [] { PyEval_SetProfile(Pace::on_event, nullptr); });
  module.def("stop_paced_threads", [] { Pace::must_stop = true; });
}

}  // namespace strop
