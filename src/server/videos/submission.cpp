#include "server/videos/submission.h"

#include <algorithm>
#include <utility>

#include "base/ascii.h"
#include "base/error.h"
#include "server/field.h"
#include "server/form.h"
#include "server/json_text.h"
#include "text/utf8.h"

namespace sluice::server::videos {
namespace {

constexpr size_t kMaxPromptBytes = 64 << 10;
constexpr int kShortEdge = 768;

// The text fields, as an object of strings. As in FastAPI, an empty one counts as absent.
Field split_form(std::vector<FormPart> parts, std::vector<image::File>& uploads) {
  JsonText fields = object();
  for (FormPart& part : parts) {
    if (part.name.ends_with("[]")) part.name.resize(part.name.size() - 2);
    if (part.value.empty()) continue;
    if (part.is_file && part.name != "input_reference" && part.name != "input_references") {
      reject(part.name, "{:.64} is not supported as a file. Send images as input_reference or input_references.",
             part.name);
    } else if (part.is_file) {
      uploads.push_back({std::move(part.name), std::move(part.value)});
    } else if (utf8::valid_prefix(part.value) < part.value.size()) {
      reject(part.name, "{:.64} is not UTF-8. A file needs a filename in its part of the form.", part.name);
    } else {
      fields.add(part.name, part.value);
    }
  }
  return Field::parse(fields.text());
}

Field parse_body(const http::Request& request, std::vector<image::File>& uploads) {
  const std::string_view type = request.header("content-type");
  const auto is = [&](std::string_view name) { return lower_case(type).starts_with(name); };
  if (is("multipart/form-data")) return split_form(parse_multipart(request.body, type), uploads);
  // curl -d gives this type to JSON too.
  if (is("application/x-www-form-urlencoded") && !request.body.starts_with('{'))
    return split_form(parse_urlencoded(request.body), uploads);
  return Field::parse(request.body);
}

bool is_false(const Field& field) {
  if (!field.is_string()) return !field.is_set();
  const std::string text = lower_case(field.string());
  return text == "false" || text == "0";
}

void read_count(const Field& field, std::optional<int>& count) {
  if (field) count = static_cast<int>(field.unquoted().integer(1, INT32_MAX));
}

void read_real(const Field& field, std::optional<double>& real) {
  if (field) real = field.unquoted().number();
}

void require(const Field& field, int only) {
  if (field && field.unquoted().number() != static_cast<float>(only)) field.reject(sluice::format("must be {}", only));
}

void refuse_other_keys(const Field& object, std::initializer_list<std::string_view> known) {
  object.each_member([&](const std::string& key, const Field& member) {
    if (member && std::ranges::count(known, key) == 0) member.reject("is not supported");
  });
}

// The model is distilled: it has no guidance, and always makes sound.
void refuse_what_cannot_be_done(const Field& body, const Field& extra) {
  body.refuse_if_set({"negative_prompt", "video_reference", "audio_reference", "control_type", "lora", "boundary_ratio",
                      "sound_duration", "start_time_seconds", "video_params", "input_references",
                      "input_reference[file_id]"});
  for (const char* scale : {"guidance_scale", "guidance_scale_2", "true_cfg_scale"}) require(body[scale], 1);
  require(body["num_outputs_per_prompt"], 1);
  require(first_given({extra["target"]["short_edge"], extra["short_edge"], body["short_edge"]}), kShortEdge);
  if (const Field more = body["enable_frame_interpolation"]; !is_false(more)) more.reject("is not supported");
  if (const Field sound = body["generate_sound"]; sound && is_false(sound)) sound.reject("cannot be turned off");
  refuse_other_keys(extra, {"task", "target", "duration", "duration_seconds", "aspect_ratio", "short_edge",
                            "flow_shift", "audio_flow_shift", "frame_index", "frame_indices"});
  refuse_other_keys(extra["target"],
                    {"duration_seconds", "aspect_ratio", "short_edge", "frame_index", "frame_indices"});
}

void read_shape(const Field& body, const Field& extra, Order& order) {
  diffusion::Request& request = order.request;
  read_count(body["width"], request.width);
  read_count(body["height"], request.height);
  if (const Field size = body["size"]) order.set_size(size.path(), size.string());
  const Field ratio = first_given({extra["target"]["aspect_ratio"], extra["aspect_ratio"], body["aspect_ratio"]});
  if (ratio && !ratio.is("auto") && !ratio.is("adaptive")) order.set_aspect_ratio(ratio.path(), ratio.string());

  // As in vLLM-Omni, a duration among the extras wins over num_frames, and that over seconds.
  read_real(first_given({extra["target"]["duration_seconds"], extra["duration_seconds"], extra["duration"]}),
            request.seconds);
  if (!request.seconds) read_count(body["num_frames"], request.frames);
  if (!request.seconds && !request.frames) read_real(body["seconds"], request.seconds);
  read_count(body["fps"], request.fps);
}

std::vector<image::Link> read_links(const Field& body) {
  std::vector<image::Link> links;
  const auto add = [&](const Field& url) { links.push_back({url.string(), url.path()}); };
  const auto add_reference = [&](const Field& reference) {
    reference.refuse_if_set({"file_id"});
    add(reference["image_url"]);
  };
  for (const char* key : {"input_reference", "image_reference"}) {
    const Field given = body[key].unquoted();
    given.is_object() ? add_reference(given) : given.each(add_reference);
  }
  if (const Field url = body["input_reference[image_url]"]) add(url);
  return links;
}

bool is_last_frame(const Field& extra, size_t images) {
  const Field target = extra["target"];
  const Field indices =
      first_given({extra["frame_indices"], extra["frame_index"], target["frame_indices"], target["frame_index"]});
  const std::string text = indices.text();
  if (images == 1 && (text == "-1" || text == "[-1]")) return true;
  if (!indices || (images == 1 && (text == "0" || text == "[0]")) || (images == 2 && text == "[0,-1]")) return false;
  indices.reject("must be [0] or [-1] for one image, or [0, -1] for two");
}

void check_task(const Field& task, size_t images) {
  if (images > 2)
    reject("input_reference", "there are {} images, but only a first and a last frame can be given", images);
  if (task && (task.one_of({"t2va", "fl2va"}) == "fl2va") != (images > 0))
    task.reject(images > 0 ? "must be fl2va, since there are images" : "is fl2va, which needs an image");
}

}  // namespace

void Submission::place(std::vector<image::File> frames) {
  if (!frames.empty()) (only_last_frame ? order.last_frame : order.first_frame) = std::move(frames.front());
  if (frames.size() == 2) order.last_frame = std::move(frames.back());
}

Submission read_submission(const http::Request& request, uint64_t seed) {
  std::vector<image::File> uploads;
  const Field body = parse_body(request, uploads), extra = body["extra_params"].unquoted();
  refuse_what_cannot_be_done(body, extra);

  Submission submission{.model = body["model"].string_or(""), .links = read_links(body)};
  diffusion::Request& wanted = submission.order.request;
  const Field prompt = body["prompt"];
  if (prompt.string().size() > kMaxPromptBytes) prompt.reject("is longer than " + human_bytes(kMaxPromptBytes));
  wanted.prompt = prompt.string();
  read_shape(body, extra, submission.order);
  read_count(body["num_inference_steps"], wanted.steps);
  read_real(first_given({extra["flow_shift"], body["flow_shift"]}), wanted.video_shift);
  read_real(first_given({extra["audio_flow_shift"], body["audio_flow_shift"]}), wanted.audio_shift);
  wanted.seed = body["seed"] ? static_cast<uint64_t>(body["seed"].unquoted().integer()) : seed;

  if (!submission.links.empty() && !uploads.empty())
    reject("input_reference", "send images as files or as URLs, not both");
  const size_t images = uploads.size() + submission.links.size();
  check_task(extra["task"], images);
  submission.only_last_frame = is_last_frame(extra, images);
  submission.place(std::move(uploads));
  return submission;
}

}  // namespace sluice::server::videos
