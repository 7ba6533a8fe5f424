#include "server/videos/router.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <utility>

#include "base/error.h"
#include "base/portable.h"
#include "server/form.h"
#include "server/videos/submission.h"

namespace sluice::server::videos {
namespace {

constexpr std::string_view kVideos = "/v1/videos", kSync = "/v1/videos/sync";

// /v1/videos/ID, or /v1/videos/ID/content.
struct JobPath {
  std::string_view id;
  bool content = false;
};

std::optional<JobPath> job_path(std::string_view path) {
  constexpr std::string_view kStart = "/v1/videos/";
  if (!path.starts_with(kStart) || path == kSync) return std::nullopt;
  path.remove_prefix(kStart.size());
  const std::string_view id = path.substr(0, path.find('/')), rest = path.substr(id.size());
  return rest.empty() || rest == "/content" ? std::optional(JobPath{id, !rest.empty()}) : std::nullopt;
}

Field query_of(const http::Request& request) {
  JsonText fields = object();
  for (const FormPart& part : parse_urlencoded(request.query)) fields.add(part.name, part.value);
  return Field::parse(fields.text());
}

void attach_file(const Video& video, http::Response& response) {
  response.content_type = "video/mp4";
  response.headers.emplace_back("Content-Disposition", sluice::format(R"(attachment; filename="{}.mp4")", video.id));
  response.body = *video.mp4;
}

// A client that waits for its video. If it leaves, the job is cancelled.
class Wait final : public http::Source {
 public:
  Wait(Jobs& jobs, std::string id) : jobs_(jobs), id_(std::move(id)) {}
  ~Wait() override { jobs_.remove(id_); }

  bool busy() const override { return true; }

  bool pull(http::Response& response) override {
    const Video video = jobs_.find(id_).value();
    if (video.mp4) {
      attach_file(video, response);
      response.headers.emplace_back("X-Inference-Time-S", sluice::format("{:.3f}", video.seconds_taken.value_or(0)));
    } else if (video.ended()) {
      response.status = 500;
      response.body = openai_error({.message = video.error}).text();
    }
    return video.ended();
  }

 private:
  Jobs& jobs_;
  std::string id_;
};

}  // namespace

// A request for a video, until it is queued.
struct Router::Arrival {
  const http::Request& request;  // outlives Response::later
  http::Wake wake;
  std::string id;
  Submission submission;
  std::unique_ptr<image::Loader::Pending> frames;
};

Router::Router(const ServerOptions& options, const Access& access, const diffusion::Pipeline& pipeline)
    : Api(options, access),
      loader_(options.media),
      jobs_(pipeline, {.unfinished = std::min(Limits().unfinished, options.max_num_queued_reqs)}) {}

std::optional<Api::Terms> Router::terms_of(const http::Request& request) const {
  const std::string_view path = path_of(request);
  if (path == kVideos) return Terms{"GET, POST"};
  if (path == kSync) return Terms{"POST"};
  if (const auto job = job_path(path)) return Terms{job->content ? "GET" : "GET, DELETE"};
  if (path == "/v1/models" || path == "/version") return Terms{"GET"};
  if (path == "/health" || path == "/ping") return Terms{"GET, POST", /*needs_key=*/false};
  return std::nullopt;
}

std::optional<http::Response> Router::answer_at_once(const http::Request& request) {
  const std::string_view path = path_of(request);
  try {
    if (const auto job = job_path(path)) return answer_for_job(request, job->id, job->content);
    if (path == kVideos && request.method == "GET") return list(request);
  } catch (const BadRequest& error) {
    return failed(request, {400, error.what(), error.field()});
  }
  if (path == "/v1/models") return list_models(std::nullopt);
  if (path == "/version") return version();
  if (!path.starts_with(kVideos)) return health();
  return jobs_.full() ? std::optional(queue_is_full(request)) : std::nullopt;
}

http::Response Router::handle(const http::Request& request, http::Wake wake) {
  const auto arrival = std::make_shared<Arrival>(Arrival{request, std::move(wake), request_id(request)});
  return guarded(request, arrival->id, [&] {
    const Submission& submission = arrival->submission = read_submission(request, next_seed());
    if (const auto failure = check_model(submission.model)) return failed(request, *failure);
    if (!submission.links.empty())
      arrival->frames = loader_.load({.links = submission.links, .as_files = true}, arrival->wake);
    return queue_when_loaded(arrival);
  });
}

http::Response Router::queue_when_loaded(const std::shared_ptr<Arrival>& arrival) {
  const http::Request& request = arrival->request;
  if (arrival->frames) {
    std::optional<image::Loaded> loaded = arrival->frames->result();
    const auto resume = [this, arrival] {
      return guarded(arrival->request, arrival->id, [&] { return queue_when_loaded(arrival); });
    };
    if (!loaded) return {.later = resume, .later_by = std::chrono::steady_clock::now() + std::chrono::minutes(1)};
    arrival->submission.place(std::move(loaded->files));
  }
  const bool waits = path_of(request) == kSync;
  const auto video = jobs_.add(std::move(arrival->submission.order), waits ? arrival->wake : nullptr);
  if (!video) return queue_is_full(request);
  if (!waits) return json_response(describe(*video));
  return {.headers = {{"X-Model", model_name()}}, .source = std::make_unique<Wait>(jobs_, video->id)};
}

http::Response Router::list(const http::Request& request) const {
  const Field query = query_of(request);
  std::vector<Video> videos = jobs_.list();
  if (!query["order"] || query["order"].one_of({"asc", "desc"}) == "desc") std::ranges::reverse(videos);
  if (const Field after = query["after"]) {
    const auto seen = std::ranges::find(videos, after.string(), &Video::id);
    videos.erase(videos.begin(), seen == videos.end() ? seen : seen + 1);
  }
  const auto limit = static_cast<size_t>(query["limit"].unquoted().int_or(INT32_MAX, 0, 100));
  const bool has_more = videos.size() > limit;
  if (has_more) videos.resize(limit);
  JsonText data = array();
  for (const Video& video : videos) data.push(describe(video));
  return json_response(object({{"object", "list"},
                               {"data", data},
                               {"first_id", videos.empty() ? JsonText() : videos.front().id},
                               {"last_id", videos.empty() ? JsonText() : videos.back().id},
                               {"has_more", has_more}}));
}

http::Response Router::answer_for_job(const http::Request& request, std::string_view id, bool content) {
  const std::optional<Video> video = jobs_.find(id);
  if (!video) return failed(request, {404, sluice::format("there is no video {:.64}", id)});
  if (request.method == "DELETE") {
    jobs_.remove(id);
    return json_response(object({{"id", id}, {"object", "video.deleted"}, {"deleted", true}}));
  }
  if (!content) return json_response(describe(*video));
  if (const Field variant = query_of(request)["variant"]) variant.one_of({"video"});
  if (!video->ended()) return failed(request, {404, "the video is not made yet. Wait until its status is completed."});
  if (!video->mp4) return failed(request, {422, "the video has failed: " + video->error});
  http::Response response;
  attach_file(*video, response);
  return response;
}

http::Response Router::queue_is_full(const http::Request& request) const {
  return failed(request, too_busy(sluice::format("the queue is full at {} videos", jobs_.limits().unfinished)));
}

JsonText Router::describe(const Video& video) const {
  constexpr std::array kStatuses{"queued", "in_progress", "completed", "failed"};
  const diffusion::Clip& clip = video.clip;
  const bool failed = video.status == Video::Status::failed;
  return object({{"id", video.id},
                 {"object", "video"},
                 {"model", model_name()},
                 {"prompt", video.prompt},
                 {"status", kStatuses.at(static_cast<size_t>(video.status))},
                 {"progress", video.percent},
                 {"seconds_left", std::optional<float>(video.seconds_left)},
                 {"size", sluice::format("{}x{}", clip.width, clip.height)},
                 {"seconds", std::to_string(std::max(std::lround(clip.seconds()), 1L))},
                 {"duration_s", static_cast<float>(clip.seconds())},
                 {"num_frames", clip.frames},
                 {"fps", clip.fps},
                 {"seed", static_cast<int64_t>(video.seed)},
                 {"created_at", video.created_at},
                 {"completed_at", video.completed_at},
                 {"expires_at", nullptr},
                 {"inference_time_s", std::optional<float>(video.seconds_taken)},
                 {"media_type", "video/mp4"},
                 {"file_name", video.mp4 ? video.id + ".mp4" : JsonText()},
                 {"error", failed ? object({{"code", "generation_failed"}, {"message", video.error}}) : JsonText()}});
}

// Of 32 bits, so that any client can read it and send it again.
uint64_t Router::next_seed() {
  const std::optional<uint64_t>& seed = options().seed;
  return static_cast<uint32_t>(seed ? random_bits(*seed, seeded_++) : std::random_device()());
}

}  // namespace sluice::server::videos
