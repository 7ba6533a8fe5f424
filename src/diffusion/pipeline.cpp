#include "diffusion/pipeline.h"

#include <algorithm>
#include <cmath>

#include "diffusion/repertoire.h"
#include "diffusion/text_encoder.h"
#include "diffusion/tracker.h"
#include "diffusion/transformer.h"

namespace sluice::diffusion {
namespace {

// A keyframe always gets the same sample of its posterior.
constexpr uint64_t kKeyframeSeed = 42;

// The keyframes, the prompt, its refinement and the modulation.
constexpr int kEncodings = 4;

class MiniMaxH3 final : public Pipeline {
 public:
  MiniMaxH3(Release release, const Backend& backend, const Precision& precision)
      : release_(std::move(release)),
        runner_{backend, precision},
        hardware_(backend.hardware()),
        text_encoder_(release_),
        transformer_(release_),
        repertoire_(release_, transformer_.patch()),
        video_decoder_(*video_weights(), repertoire_.video_config()),
        audio_decoder_(*release_.weights("audio_vae", repertoire_.audio_config()), repertoire_.audio_config()) {
    if (text_encoder_.width() != transformer_.prompt_width()) {
      transformer_.config().refuse("text_dim", "it must be the text encoder's hidden_size");
    }
  }

  Clip check(const Request& request) const override { return admit(request).clip; }

  void generate(const Request& request, Sink& sink, const std::function<void(const Progress&)>& report,
                const std::stop_token& stop) const override {
    const Job job = admit(request);
    Tracker tracker(job.video.steps(), report, stop);
    const Runner runner{runner_.backend, runner_.precision, [&] { tracker.pause(); }};

    tracker.encoding(0, kEncodings);
    const std::vector<image::Bitmap> keyframes = keyframes_of(request, job.clip);
    Latents latents(transformer_.patch(), job.extent, encode_keyframes(runner, keyframes, job), Noise(request.seed));
    tracker.encoding(1, kEncodings);
    EncodedPrompt prompt = text_encoder_.encode(runner, text_encoder_.tokenise(request.prompt), keyframes);
    tracker.encoding(2, kEncodings);
    denoise(runner, job, std::move(prompt), latents, tracker);

    tracker.decoding(0, 1);
    std::vector<float> samples = audio_decoder_.decode(runner, latents.audio());
    samples.resize(job.clip.samples() * Clip::kChannels);  // a latent of sound is not a whole part of a frame
    sink.sound(samples);
    video_decoder_.decode(
        runner, latents.video(), [&](const image::Bitmap& frame) { sink.frame(frame); },
        [&](int done, int total) { tracker.decoding(done, total); });
  }

 private:
  std::unique_ptr<Checkpoint> video_weights() const { return release_.weights("vae", repertoire_.video_config()); }

  Job admit(const Request& request) const {
    Job job = repertoire_.resolve(request);
    const int keyframe_rows = static_cast<int>(job.anchors.size()) * job.extent.frame_rows();
    if (keyframe_rows > 0 && !text_encoder_.reads_images()) {
      reject(request.first_frame ? "input_reference" : "last_frame",
             "a first or last frame needs the text encoder's vision tower, which its weights lack");
    }
    // The tower has about one token for each row of a keyframe.
    const int prompt_rows = static_cast<int>(text_encoder_.tokenise(request.prompt).size()) + keyframe_rows;
    const int rows = prompt_rows + keyframe_rows + job.extent.audio_rows() + job.extent.video_rows();
    require_room("prompt", "the text encoder", text_encoder_.bytes(runner_, prompt_rows), "use quantised weights");
    require_room("size", "the transformer", transformer_.bytes(runner_, rows),
                 "ask for a smaller or shorter clip, or use quantised weights");
    return job;
  }

  void require_room(const std::string& field, std::string_view part, int64_t bytes, std::string_view remedy) const {
    constexpr double kGiB = 1 << 30;
    if (bytes <= hardware_.free_bytes) return;
    reject(field, "{} needs {:.1f} GiB for this, but {} has {:.1f} GiB free; {}", part, bytes / kGiB, hardware_.name,
           hardware_.free_bytes / kGiB, remedy);
  }

  std::vector<vae::VideoLatents> encode_keyframes(const Runner& runner, const std::vector<image::Bitmap>& keyframes,
                                                  const Job& job) const {
    std::vector<vae::VideoLatents> encoded;
    if (keyframes.empty()) return encoded;
    const vae::FrameEncoder encoder(*video_weights(), repertoire_.video_config(), job.clip.width);
    const std::vector<float> noise =
        Noise(kKeyframeSeed).draw(int64_t{job.extent.frame_rows()} * transformer_.patch().video_width());
    for (const image::Bitmap& frame : keyframes) encoded.push_back(encoder.encode(runner, frame, noise));
    return encoded;
  }

  void denoise(const Runner& runner, const Job& job, EncodedPrompt prompt, Latents& latents, Tracker& tracker) const {
    const Program program = transformer_.program_for(runner, std::move(prompt.rows));
    tracker.encoding(3, kEncodings);
    std::vector<std::vector<float>> conditions = transformer_.modulation().for_steps(runner, job.times());
    const Packing packing(prompt.types, job.anchors, job.extent);
    Step step = Transformer::step_for(packing, latents);
    const std::unique_ptr<Executor> executor = runner.load(program, packing.rows());
    tracker.denoising(0);
    for (int i = 0; i < job.video.steps(); ++i) {
      step.conditions = std::move(conditions[i]);
      const std::vector<float> velocities = run_whole(*executor, step, runner.pause);
      if (!std::ranges::all_of(velocities, [](float velocity) { return std::isfinite(velocity); })) {
        fail("step {} gave values that are not finite; check the weights and --precision", i + 1);
      }
      latents.advance(velocities, job.audio.stride(i), job.video.stride(i));
      tracker.denoising(i + 1);
    }
  }

  Release release_;
  Runner runner_;
  Hardware hardware_;  // as it is between jobs
  TextEncoder text_encoder_;
  Transformer transformer_;
  Repertoire repertoire_;
  vae::VideoDecoder video_decoder_;
  vae::AudioDecoder audio_decoder_;
};

}  // namespace

std::unique_ptr<Pipeline> open_pipeline(const std::filesystem::path& folder, const Backend& backend,
                                        const Precision& precision, const PipelineOptions& options) {
  return std::make_unique<MiniMaxH3>(Release(folder, options), backend, precision);
}

}  // namespace sluice::diffusion
