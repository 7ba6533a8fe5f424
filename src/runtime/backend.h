#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "runtime/plan.h"
#include "runtime/program.h"
#include "runtime/step.h"

namespace sluice {

// The sizes that an executor is built for. No step may exceed them.
struct Capacity {
  int slots = 0;        // sequences and snapshots that hold state at once
  int pages = 0;        // of the KV cache
  int context = 0;      // positions of one sequence
  int rows = 0;         // of one step
  int readouts = 0;     // of one step
  int spare_slots = 0;  // how many of the slots are left for snapshots even when the most sequences run
  int drafts = 0;       // of one sequence in one step; at most kMaxDrafts
  // Spill room, which copies alone can name. Host memory is taken as each is first written, at most per_slot or
  // per_page bytes of it, and is kept; so use the lowest indices first.
  int host_slots = 0;
  int host_pages = 0;
  int window_pages = 0;  // of the second pool, which has no spill room

  int sequences() const { return slots - spare_slots; }
};

// An executor takes at most weights + workspace + slots * per_slot + pages * per_page + window_pages * per_window_page
// bytes of its device.
struct MemoryNeeds {
  int64_t weights = 0;
  int64_t workspace = 0;
  int64_t per_slot = 0;
  int64_t per_page = 0;  // 0 if every layer has window pages
  int64_t per_window_page = 0;
};

struct Hardware {
  std::string name;
  Device device = Device::cpu;
  int64_t total_bytes = 0;
  int64_t free_bytes = 0;
  double bytes_per_second = 0;  // sustained; 0 if unknown
  double flops_per_second = 0;
  int64_t host_bytes = 0;  // all that the process may use, if the device has memory of its own; otherwise 0
  double host_bytes_per_second = 0;
};

constexpr int kStepsInFlight = 2;

// A program with its weights and caches on a device. One thread drives it.
class Executor {
 public:
  virtual ~Executor() = default;

  // Queues a step. At most kStepsInFlight may be uncollected. They run in order, so a step may take over the slots
  // and pages of a sequence that an earlier one still uses.
  virtual void submit(const Step& step) = 0;

  // Waits for the oldest uncollected step, and returns a token for each of its readouts: kRejected for the rows of
  // drafts that were not accepted. So a sequence's run is its results up to the first kRejected, and is never empty.
  virtual std::vector<ScoredToken> collect() = 0;

  // The vectors for the pools of the step last collected, in order, each of Program::pooled_width(). Call it at most
  // once, before the next submit or collect.
  virtual std::vector<float> take_vectors() { fail("this back end lacks pooling"); }

  // For a long step without masks, on an executor that is idle. Each call of run_part waits for one more launch, and
  // returns false once there is only collect left. A GPU runs nothing of the step between the calls.
  virtual void submit_in_parts(const Step& step) { submit(step); }
  virtual bool run_part() { return false; }

  // A step with masked readouts runs up to its sampling and waits. These two concern that step, once all before it are
  // collected, and supply_masks must precede the next submit or collect.

  // Waits for the drafter only, and returns the token of each row of the sequences that decode.
  virtual std::vector<Token> await_drafts() { fail("this back end takes no masks"); }

  // mask_words(vocabulary) words for each masked readout, in order. Each must allow a token, even after a draft that
  // the mask before forbids. They apply with the biases, so log probabilities ignore them.
  virtual void supply_masks(std::span<const uint32_t> /*masks*/) { fail("this back end takes no masks"); }

  // The rest concerns the last step, and needs every step collected.
  virtual const Plan& last_plan() const = 0;
  virtual std::vector<double> last_launch_seconds() = 0;  // one for each launch of last_plan
  virtual std::vector<float> read(Value kept) = 0;        // [rows, width]
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual Hardware hardware() const = 0;

  // These two touch neither the weights nor the device. `memory` ignores capacity.pages and window_pages.
  virtual Plan plan(const Program& program, const Precision& precision, const StepShape& shape) const = 0;
  virtual MemoryNeeds memory(const Program& program, const Precision& precision, const Capacity& capacity) const = 0;

  // Packs the weights and allocates the caches. `program` must outlive the executor.
  virtual std::unique_ptr<Executor> load(const Program& program, const Precision& precision,
                                         const Capacity& capacity) const = 0;
};

}  // namespace sluice
