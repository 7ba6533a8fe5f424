#include "diffusion/tracker.h"

namespace sluice::diffusion {
namespace {

// Work is counted in steps. These are rough, at the release's size.
constexpr double kEncodingWork = 3, kDecodingWork = 2;

}  // namespace

void Tracker::pause() const {
  if (stop_.stop_requested()) throw Cancelled();
}

void Tracker::encoding(int done, int total) const { report("encoding", done, total, kEncodingWork * done / total); }

void Tracker::denoising(int done) {
  if (done == 0) {
    first_step_ = Clock::now();
  } else {
    step_seconds_ = std::chrono::duration<double>(Clock::now() - first_step_).count() / done;
  }
  report("denoising", done, steps_, kEncodingWork + done);
}

void Tracker::decoding(int done, int total) const {
  report("decoding", done, total, kEncodingWork + steps_ + kDecodingWork * done / total);
}

void Tracker::report(std::string_view stage, int done, int total, double work) const {
  pause();
  const double all = kEncodingWork + steps_ + kDecodingWork;
  Progress progress{stage, done, total, work / all};
  if (step_seconds_) progress.seconds_left = (all - work) * *step_seconds_;
  if (report_) report_(progress);
}

}  // namespace sluice::diffusion
