// Watches the simulator and its kernel for races, and counts what makes a step slow on hardware.
#include <ATen/record_function.h>
#include <c10/util/hash.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <mutex>
#include <set>
#include <unordered_set>

#include "sim/cann/control.h"
#include "sim/torch/kernel/observer.h"
#include "sim/torch/preflight/calls.h"
#include "sim/torch/preflight/history.h"
#include "sim/torch/preflight/ranges.h"
#include "sim/torch/preflight/ranks.h"
#include "sim/torch/preflight/summary.h"

namespace npu::checks {
namespace {

// The texts must last as long as the process.
struct Subject {
  const char* kind;
  const char* name;
  Place place;
  // The rest is for races.
  bool written = false;
  const char* earlier_name = "";
  Place earlier_place = 0;
  bool earlier_written = false;
  bool depends_on_indices = false;

  auto operator<=>(const Subject&) const = default;
};

struct Total {
  uint64_t count = 0;
  uint64_t bytes = 0;
};

// The shapes that one operator has had at one place.
struct Shapes {
  static constexpr size_t kMost = 256;

  std::unordered_set<size_t> hashes;
  uint64_t step_of_newest = 0;
};

struct Caller {
  bool has_launched = false;
  Clock asked;
  // The operator whose wait has been counted.
  uint64_t waited_in = 0;
};

thread_local Caller caller;

const char* operator_or(const char* function) {
  const char* name = current_operator();
  return name == nullptr ? function : name;
}

// The dry run of torch_npu's operators turns these callbacks off. Its work is not the program's.
bool in_dry_run() { return !at::isRecordFunctionEnabled(); }

Extent extent_of(const sim::Range& range) {
  const auto begin = reinterpret_cast<uintptr_t>(range.address);
  return {begin, begin + range.size};
}

// The tensor of which a kernel touches only some elements, or null. An operator whose schema takes
// indices or a mask applies them to its first argument, and touches the others whole.
const device::Use* indexed_among(c10::ArrayRef<device::Use> uses) {
  const bool takes_indices = std::ranges::any_of(
      uses, [](const device::Use& use) { return use.is_index && !use.written; });
  return takes_indices && !uses.front().is_index ? &uses.front() : nullptr;
}

// Whether two accesses meet whatever the indices are: one of them touches all that the other could.
bool surely_meet(const Access& one, const Access& other) {
  if (one.is_indexed) {
    return !other.is_indexed && other.extent.covers(one.extent);
  }
  return !other.is_indexed || one.extent.covers(other.extent);
}

class Checker final : public sim::Observer, public device::KernelObserver, public HostObserver {
 public:
  explicit Checker(Summary& summary) : summary(summary) {}

  Summary& summary;
  std::atomic<uint64_t> step = 0;

  void work(const void* stream, const char* function,
            const std::vector<sim::Range>& ranges) override {
    if (in_dry_run()) {
      return;
    }
    const std::scoped_lock lock(mutex_);
    Task task(*this, stream, function);
    for (const sim::Range& range : ranges) {
      task.touch(range, /*is_tensor=*/false, /*is_indexed=*/false);
    }
  }

  void ran(void* handle, c10::ArrayRef<device::Use> uses, bool host_waits) override {
    if (in_dry_run()) {
      return;
    }
    const void* stream = npusimObservedStream(handle);
    {
      const std::scoped_lock lock(mutex_);
      Task task(*this, stream, "a kernel");
      size_t shapes = 0;
      const device::Use* indexed = indexed_among(uses);
      for (const device::Use& use : uses) {
        const at::TensorBase& tensor = use.tensor;
        if (tensor.is_privateuseone() && tensor.layout() == c10::kStrided && tensor.numel() > 0) {
          shapes = c10::hash_combine(shapes, c10::hash<c10::IntArrayRef>()(tensor.sizes()));
          task.touch(ranges_of(tensor, use.written), /*is_tensor=*/true, &use == indexed);
        }
      }
      note_shapes(shapes);
    }
    if (host_waits) {
      host_asks(stream);
      host_learns(/*finished=*/true, /*blocked=*/true);
    }
  }

  void traffic(sim::Traffic kind, const char* function, size_t bytes) override {
    constexpr std::array kKinds{"to_device", "to_host", "between_devices", "collective"};
    const char* name = kind == sim::Traffic::kCollective ? function : operator_or(function);
    if (!in_dry_run()) {
      count({kKinds.at(static_cast<size_t>(kind)), name, latest_place()}, bytes);
    }
  }

  void copied_between_devices(size_t bytes) override {
    traffic(sim::Traffic::kBetweenDevices, "a kernel", bytes);
  }

  void recorded(const void* event, const void* stream) override {
    const std::scoped_lock lock(mutex_);
    order_.record(event, stream);
  }

  void stream_waits(const void* stream, const void* event) override {
    const std::scoped_lock lock(mutex_);
    order_.wait(stream, event);
  }

  void host_asks(const void* name) override {
    const std::scoped_lock lock(mutex_);
    order_.add_to(caller.asked, name);
  }

  void host_learns(bool finished, bool blocked) override {
    const Clock asked = std::exchange(caller.asked, {});
    // A watchdog sees everything finish, and tells the program nothing.
    const bool is_programs = caller.has_launched || PyGILState_GetThisThreadState() != nullptr;
    if (!is_programs || (blocked && in_dry_run())) {
      return;
    }
    if (finished) {
      const std::scoped_lock lock(mutex_);
      order_.host.join(asked);
    }
    if (blocked && (caller.has_launched || current_operator() != nullptr)) {
      count_wait();
    }
  }

  void destroyed(const void* name) override {
    const std::scoped_lock lock(mutex_);
    order_.forget(name);
    communicators_.erase(name);
  }

  void freed(const void* address, size_t size) override {
    const auto begin = reinterpret_cast<uintptr_t>(address);
    const std::scoped_lock lock(mutex_);
    history_.forget(begin, begin + size);
  }

  void memory_grew(int physical_device, uint64_t used) override {
    const std::scoped_lock lock(mutex_);
    uint64_t& peak = summary.peaks.at(physical_device);
    peak = std::max(peak, used);
  }

  void memory_refused(uint64_t bytes) override {
    count({"out_of_memory", operator_or(""), latest_place()}, bytes);
    ++summary.alarms;
  }

  // Counts a communicator that many others over the same devices already stand beside. Data,
  // tensor and expert parallelism together need only a few.
  void joined(const void* communicator, uint64_t devices, uint64_t bytes) override {
    constexpr int kMostAlike = 8;
    std::unique_lock lock(mutex_);
    communicators_[communicator] = devices;
    const auto alike = std::ranges::count_if(
        communicators_, [&](const auto& each) { return each.second == devices; });
    lock.unlock();
    if (alike > kMostAlike) {
      count({"communicators", "", latest_place()}, bytes);
      ++summary.alarms;
    }
  }

  Ranks& ranks() override { return ranks_; }

  Summary& process_summary() override { return summary; }

  bool is_in_use(const sim::Range& range) override {
    const std::scoped_lock lock(mutex_);
    return unfinished_access(range).has_value();
  }

  bool host_touches(const sim::Range& range, bool is_certain) override {
    const std::scoped_lock lock(mutex_);
    const std::optional<Access> earlier = unfinished_access(range);
    if (earlier) {
      count_race({is_certain ? "race_with_host" : "race_with_host_view", operator_or(""),
                  latest_place(), range.written, earlier->name, earlier->place, earlier->written});
    }
    return earlier.has_value();
  }

  // A list of each subject's fields with its count and bytes, and the places.
  PyObject* report() {
    std::unique_lock lock(mutex_);
    const auto tally = tally_;
    // Making Python objects can start the collector, and so free device memory.
    lock.unlock();
    PyObject* rows = PyList_New(0);
    for (const auto& [of, total] : tally) {
      append(rows, Py_BuildValue("ssIisIiiKK", of.kind, of.name, of.place, of.written,
                                 of.earlier_name, of.earlier_place, of.earlier_written,
                                 of.depends_on_indices, total.count, total.bytes));
    }
    return Py_BuildValue("NN", rows, list_places());
  }

 private:
  // One piece of work. It counts each race once, however many ranges show it.
  class Task {
   public:
    Task(Checker& checker, const void* stream, const char* function)
        : checker_(checker),
          stream_(stream == nullptr ? nullptr : &checker.order_.submit(stream)),
          name_(operator_or(function)) {
      caller.has_launched = true;
      ++checker.summary.launches;
    }

    // The ranges are those of one tensor or buffer, in the order of their addresses.
    void touch(c10::ArrayRef<sim::Range> ranges, bool is_tensor, bool is_indexed) {
      const Extent whole{extent_of(ranges.front()).begin, extent_of(ranges.back()).end};
      std::optional<Lifetime> lifetime;
      if (is_tensor) {
        lifetime = live_blocks().lifetime_at(whole.begin);
      }
      for (const sim::Range& range : ranges) {
        const Extent run = extent_of(range);
        Access access{name_, place_, range.written, is_indexed, is_indexed ? whole : run};
        access.lifetime = lifetime;
        if (range.size > 0) {
          check_and_add(run, access);
        }
      }
    }

   private:
    void check_and_add(const Extent& run, Access& access) {
      const Clock& clock = stream_ == nullptr ? checker_.order_.host : stream_->clock;
      checker_.history_.check(run.begin, run.end, access.written, clock,
                              [&](const Access& earlier) { race(earlier, access); });
      // The host's own work is over before anything else is submitted.
      if (stream_ != nullptr) {
        access.stream = stream_->number;
        access.tick = clock.of(stream_->number);
        checker_.history_.add(run.begin, run.end, access);
      }
    }

    void race(const Access& earlier, const Access& later) {
      const char* kind = "race";
      if (earlier.lifetime) {
        kind = earlier.lifetime->expired() ? "race_on_reused_block" : "race_on_tensor";
      }
      const Subject subject{
          kind,         name_,         place_,          later.written,
          earlier.name, earlier.place, earlier.written, !surely_meet(earlier, later)};
      if (counted_.insert(subject).second) {
        checker_.count_race(subject);
      }
    }

    Checker& checker_;
    const Order::Stream* stream_;
    const char* name_;
    Place place_ = latest_place();
    std::set<Subject> counted_;
  };

  // These two need the mutex.
  void count_race(const Subject& subject) {
    if (!ranks_.has_failed && ++tally_[subject].count == 1) {
      ++summary.alarms;
    }
  }

  // Returns a stream's access that conflicts with the host's, and that the host has not waited for.
  std::optional<Access> unfinished_access(const sim::Range& range) const {
    std::optional<Access> found;
    const auto [begin, end] = extent_of(range);
    history_.check(begin, end, range.written, order_.host,
                   [&](const Access& earlier) { found = earlier; });
    return found;
  }

  static void append(PyObject* list, PyObject* item) {
    PyList_Append(list, item);
    Py_XDECREF(item);
  }

  void count(const Subject& subject, size_t bytes = 0) {
    const std::scoped_lock lock(mutex_);
    Total& total = tally_[subject];
    ++total.count;
    total.bytes += bytes;
  }

  void count_wait() {
    if (const char* name = current_operator()) {
      if (std::exchange(caller.waited_in, operator_serial()) != operator_serial()) {
        count({"host_wait", name, latest_place()});
      }
    } else if (syscall(SYS_gettid) != getpid()) {
      count({"host_wait", "synchronize", latest_place()});
    } else if (!wait_is_pending_) {
      // Python runs this as soon as the native call has returned, while still on the same line.
      wait_is_pending_ =
          Py_IsInitialized() != 0 && Py_AddPendingCall(&count_pending_wait, this) == 0;
    }
  }

  static int count_pending_wait(void* checker) {
    auto& self = *static_cast<Checker*>(checker);
    self.wait_is_pending_ = false;
    // Exit handlers wait too, but for no line of the program.
    if (in_program()) {
      self.count({"host_wait", "synchronize", place_of_python_stack()});
    }
    return 0;
  }

  // Counts the steps in which the operator has met a shape for the first time.
  void note_shapes(size_t hash) {
    const Subject subject{"new_shape", operator_or("a kernel"), latest_place()};
    Shapes& shapes = shapes_[subject];
    if (shapes.hashes.size() < Shapes::kMost && shapes.hashes.insert(hash).second &&
        std::exchange(shapes.step_of_newest, step) != step) {
      ++tally_[subject].count;
    }
  }

  std::mutex mutex_;
  Order order_;
  History history_;
  Ranks ranks_;
  // The devices of each communicator that is alive.
  std::map<const void*, uint64_t> communicators_;
  std::map<Subject, Total> tally_;
  std::map<Subject, Shapes> shapes_;
  // Only the main thread uses it.
  bool wait_is_pending_ = false;
};

Checker* checker = nullptr;

// Notes a SIGTERM that ends the process, which tells a helper that was dismissed from one that
// crashed. The signal then has its usual effect.
void note_termination() {
  struct sigaction action{};
  if (sigaction(SIGTERM, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) {
    return;
  }
  action.sa_flags = SA_RESETHAND;
  action.sa_handler = [](int number) {
    checker->summary.was_terminated = 1;
    static_cast<void>(raise(number));
  };
  sigaction(SIGTERM, &action, nullptr);
}

}  // namespace

// Python calls these with the GIL held.
#pragma GCC visibility push(default)
extern "C" {

// A forked child calls it again, since the parent's checker may have been in use at the fork.
device::KernelObserver* npu_checks_start(Summary* summary) {
  if (checker == nullptr) {
    // Python's exit handlers are not told the status.
    on_exit([](int status, void*) { checker->summary.exit_status = status & 0xff; }, nullptr);
  }
  checker = new Checker(*summary);
  note_termination();
  npusimObserve(checker);
  host_observer = checker;
  return checker;
}

void npu_checks_watch_calls(PyObject* listener) { watch_calls(listener); }

void npu_checks_watch_ranks() { checker->ranks().watch(); }

PyObject* npu_checks_ranks() { return checker->ranks().state(operators_called()); }

void npu_checks_set_step(uint64_t step) { checker->step = step; }

void npu_checks_count_alarm() { ++checker->summary.alarms; }

Place npu_checks_place() { return place_of_python_stack(); }

PyObject* npu_checks_report() { return checker->report(); }
}
#pragma GCC visibility pop

}  // namespace npu::checks
