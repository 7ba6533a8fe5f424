#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "chat/text_model.h"
#include "checkpoint/hub.h"
#include "engine/options.h"
#include "fleet/kv_events.h"
#include "models/model.h"
#include "ranks/topology.h"
#include "server/server.h"

namespace sluice::ranks {
class World;
}

// What the command line can ask for, as plain data.
namespace sluice::cli {

// A model, and where and how it runs.
struct ModelFlags {
  std::string model;  // a folder, a GGUF file or a hub id
  HubOptions hub;
  std::string hf_overrides;
  std::string quantization;
  std::string transformer, text_encoder;  // in place of a video model's own, or empty
  sluice::Purpose purpose;                // its context comes from `engine`
  bool language_model_only = false;
  std::optional<int> max_images;
  LoadFormat load_format = LoadFormat::safetensors;
  std::optional<Device> device;  // unset: the GPU if there is one
  int threads = 0;
  std::optional<int64_t> offload_bytes;  // unset: what does not fit
  std::string precision;
  std::string kv_cache_dtype;  // as --precision spells it, or empty
  EngineOptions engine;        // its precision comes from the two above
  chat::TextOptions text;
  ranks::Topology topology;
  ranks::World* world = nullptr;  // once this process has become one of its ranks
};

struct SamplingFlags {
  std::optional<float> temperature, top_p, presence_penalty;
  std::optional<int> top_k;
  std::optional<uint64_t> seed;

  SamplingParams over(SamplingParams params) const {
    params.temperature = temperature.value_or(params.temperature);
    params.top_p = top_p.value_or(params.top_p);
    params.presence_penalty = presence_penalty.value_or(params.presence_penalty);
    params.top_k = top_k.value_or(params.top_k);
    return params;
  }
};

struct Serve {
  ModelFlags model;
  server::ServerOptions server;
  std::optional<fleet::KvEventsOptions> kv_events;
};

struct Complete {
  ModelFlags model;
  SamplingFlags sampling;
  std::string prompt;
  int max_tokens = 256;
};

constexpr const char* kChatKeys =
    "Each line is a message. Ctrl-C stops a reply, /clear starts over, /exit or Ctrl-D ends the chat.";

struct Chat {
  ModelFlags model;
  SamplingFlags sampling;
  std::string system_prompt;
  std::optional<int> max_tokens;
};

struct Video {
  ModelFlags model;
  std::string prompt;
  std::string output;
  std::string first_frame, last_frame;
  std::string size, aspect_ratio;
  std::optional<double> seconds, video_shift, audio_shift;
  std::optional<int> frames, steps;
  std::optional<uint64_t> seed;
};

struct Pull {
  ModelFlags model;
};

struct Explain {
  ModelFlags model;
  std::optional<int> batch;
  int prefill = 0;
  std::optional<int> context;
  bool json = false;
};

struct Bench {
  ModelFlags model;
  std::vector<std::string> serve_flags;  // `model`'s flags as they were given, for a server of our own
  std::string url;
  std::string api_key;
  std::string measures = "decode-1,prefill-1024";
  SamplingFlags sampling;
  int prompt_tokens = 1024;
  int output_tokens = 256;
  int turn_tokens = 200;
  int requests = 128;
  int concurrency = 32;
  int steps = 64;
  int repeats = 3;
  std::optional<int> vocab_size;
  bool profile = false;
  bool json = false;
};

using Command = std::variant<Serve, Complete, Chat, Video, Pull, Explain, Bench>;

void run(const Serve& command);
void run(const Complete& command);
void run(const Chat& command);
void run(const Video& command);
void run(const Pull& command);
void run(const Explain& command);
void run(const Bench& command);

}  // namespace sluice::cli
