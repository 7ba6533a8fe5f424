#include "server/videos/jobs.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "diffusion/mp4.h"
#include "server/dialect.h"

namespace sluice::server::videos {

using Status = Video::Status;

Jobs::Jobs(const diffusion::Pipeline& pipeline, const Limits& limits)
    : pipeline_(pipeline), limits_(limits), worker_([this](const std::stop_token& closing) { work(closing); }) {}

bool Jobs::full() const {
  const std::lock_guard lock(mutex_);
  return !has_room();
}

std::optional<Video> Jobs::add(Order order, std::function<void()> on_end) {
  const Video video{.id = random_id("video_gen_"),
                    .prompt = order.request.prompt,
                    .seed = order.request.seed,
                    .clip = pipeline_.check(order.decoded()),
                    .created_at = unix_time()};
  const std::lock_guard lock(mutex_);
  if (!has_room()) return std::nullopt;
  jobs_.push_back(std::make_shared<Job>(Job{video, std::move(order), std::move(on_end)}));
  added_.notify_one();
  return video;
}

std::optional<Video> Jobs::find(std::string_view id) const {
  const std::lock_guard lock(mutex_);
  const auto job = position(id);
  return job == jobs_.end() ? std::nullopt : std::optional((*job)->video);
}

std::vector<Video> Jobs::list() const {
  const std::lock_guard lock(mutex_);
  std::vector<Video> videos;
  for (const auto& job : jobs_) {
    if (!job->on_end) videos.push_back(job->video);
  }
  return videos;
}

bool Jobs::remove(std::string_view id) {
  const std::lock_guard lock(mutex_);
  const auto job = position(id);
  if (job == jobs_.end()) return false;
  (*job)->stop.request_stop();
  jobs_.erase(job);
  return true;
}

void Jobs::work(const std::stop_token& closing) {
  const auto next = [&] {
    return std::ranges::find(jobs_, Status::queued, [](const auto& job) { return job->video.status; });
  };
  while (true) {
    std::unique_lock lock(mutex_);
    added_.wait(lock, closing, [&] { return next() != jobs_.end(); });
    if (closing.stop_requested()) return;
    const std::shared_ptr<Job> job = *next();
    job->video.status = Status::in_progress;
    lock.unlock();
    const std::stop_callback cancel(closing, [&] { job->stop.request_stop(); });
    run(*job);
  }
}

void Jobs::run(Job& job) {
  Video& video = job.video;
  const auto report = [&](const diffusion::Progress& progress) {
    const std::lock_guard lock(mutex_);
    video.percent = std::min(static_cast<int>(100 * progress.fraction), 99);
    video.seconds_left = progress.seconds_left;
  };
  log::info("{} has started", video.id);
  const auto start = std::chrono::steady_clock::now();
  std::shared_ptr<const std::string> mp4;
  std::string error;
  try {
    const diffusion::Request request = std::exchange(job.order, {}).decoded();
    mp4 = std::make_shared<std::string>(diffusion::generate_mp4(pipeline_, request, report, job.stop.get_token()));
  } catch (const DeviceError& failure) {
    error = failure.what();
    healthy_ = false;
  } catch (const std::exception& failure) {
    error = failure.what();
  }
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;

  const std::lock_guard lock(mutex_);
  if (job.stop.stop_requested()) return log::info("{} was cancelled", video.id);
  mp4 ? log::info("{} took {:.1f} s", video.id, taken.count()) : log::error("{} failed: {}", video.id, error);
  video.status = mp4 ? Status::completed : Status::failed;
  if (mp4) video.percent = 100;
  video.seconds_left.reset();
  video.completed_at = unix_time();
  video.seconds_taken = taken.count();
  video.mp4 = std::move(mp4);
  video.error = std::move(error);
  job.on_end ? job.on_end() : forget_oldest();
}

bool Jobs::has_room() const {
  return std::ranges::count_if(jobs_, [](const auto& job) { return !job->video.ended(); }) < limits_.unfinished;
}

auto Jobs::position(std::string_view id) const -> std::list<std::shared_ptr<Job>>::const_iterator {
  return std::ranges::find_if(jobs_, [&](const auto& job) { return job->video.id == id; });
}

void Jobs::forget_oldest() {
  int kept = 0;
  int64_t bytes = 0;
  for (auto job = jobs_.end(); job != jobs_.begin();) {
    const Video& video = (*--job)->video;
    if (!video.ended() || (*job)->on_end) continue;
    if (video.mp4) bytes += std::ssize(*video.mp4);
    if (++kept > limits_.kept || (kept > 1 && bytes > limits_.kept_bytes)) job = jobs_.erase(job);
  }
}

}  // namespace sluice::server::videos
