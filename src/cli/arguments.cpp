#include "cli/arguments.h"

#include <CLI/CLI.hpp>
#include <algorithm>

#include "base/env.h"
#include "base/error.h"
#include "base/suggestion.h"
#include "cli/dotted_flags.h"
#include "cli/flag_group.h"
#include "cli/purpose_flags.h"
#include "cli/values.h"
#include "cli/vllm_flags.h"

namespace sluice::cli {
namespace {

constexpr Range kFromZero{.least = 0};
constexpr int64_t kLargest = std::numeric_limits<int64_t>::max();

// The groups of flags that `bench` hands on to a server of its own.
constexpr const char* kModel = "Model";
constexpr const char* kDevice = "Device";
constexpr const char* kMemory = "Memory and batching";

void add_source(CLI::App& app, ModelFlags& flags) {
  Group group(app, kModel);
  group.text("MODEL", "", flags.model,
             "A folder, a GGUF file, or a hub id such as Qwen/Qwen3.5-0.8B or ORG/REPO:Q4_K_M");
  group.text("--model", "MODEL", flags.model, "The same, as a flag");
  group.text("--revision", "NAME", flags.hub.revision, "A branch, tag or commit on the hub [main]");
  group.text("--download-dir", "DIR", flags.hub.download_dir, "Where downloads go [the Hugging Face cache]");
  group.text("--hf-overrides", "JSON", flags.hf_overrides, R"(Changes config.json, such as '{"rope_theta": 1e6}')");
  group.text("-q,--quantization", "NAME", flags.quantization, "fp8 converts a bf16 checkpoint at load [as stored]");
}

void add_load_format(CLI::App& app, ModelFlags& flags) {
  Group(app, kModel)
      .choice("--load-format", flags.load_format,
              {{"auto", LoadFormat::safetensors},
               {"safetensors", LoadFormat::safetensors},
               {"gguf", LoadFormat::safetensors},
               {"dummy", LoadFormat::dummy}},
              "dummy makes up weights from config.json alone");
}

void add_video_parts(CLI::App& app, ModelFlags& flags) {
  Group group(app, kModel);
  group.text("--transformer", "MODEL", flags.transformer, "In place of a video model's own, such as a quantised one");
  group.text("--text-encoder", "MODEL", flags.text_encoder, "The same for its text encoder");
}

void add_one_device(CLI::App& app, ModelFlags& flags) {
  Group group(app, kDevice);
  group.choice("--device", flags.device, {{"auto", {}}, {"cpu", Device::cpu}, {"cuda", Device::cuda}},
               "auto takes the GPU if there is one");
  group.count("--threads", flags.threads, "CPU threads of each rank [its share of the cores]", {.most = 1024});
  group.text("--precision", "ROLE=DTYPE,...", flags.precision, "Overrides dtypes; `sluice explain` lists the roles");
}

void add_device(CLI::App& app, ModelFlags& flags) {
  add_one_device(app, flags);
  Group group(app, kDevice);
  group.choice("--kv-cache-dtype", flags.kv_cache_dtype,
               {{"auto", ""}, {"bfloat16", "bf16"}, {"fp8", "fp8"}, {"fp8_e4m3", "fp8"}},
               "fp8 halves the KV cache, and is lossy");
  constexpr Range kRanks{.most = 1024};
  ranks::Topology& topology = flags.topology;
  group.count("--tensor-parallel-size", topology.tensor, "Splits each layer over N devices", kRanks);
  group.toggle("--enable-expert-parallel", topology.expert_parallel, "Gives those devices whole experts");
  group.count("--pipeline-parallel-size", topology.pipeline, "Deals the layers out to N stages", kRanks);
  group.count("--data-parallel-size", topology.replicas, "Runs N replicas", kRanks);
  group.value("--cpu-offload-gb", "GIB", "Of a GPU's experts, to keep in host memory [what does not fit]",
              [&flags](const std::string& text) { flags.offload_bytes = parse_gibibytes("--cpu-offload-gb", text); });
}

void add_purpose(CLI::App& app, ModelFlags& flags) {
  Purpose& purpose = flags.purpose;
  using Task = Purpose::Task;
  Group group(app, kModel);
  group.choice("--runner", purpose.task,
               {{"auto", Task::declared}, {"generate", Task::generate}, {"pooling", Task::embed}},
               "pooling gives vectors instead of text [as the checkpoint declares]");
  group.value("--convert", "auto|none|embed", "embed is the same as --runner pooling",
              [&purpose](const std::string& text) {
                if (text == "embed") {
                  purpose.task = Task::embed;
                } else if (text != "auto" && text != "none") {
                  fail("--convert {} is not supported; use one of auto, none, embed", text);
                }
              });
  group.value("--pooler-config", "JSON", R"(Such as '{"pooling_type": "MEAN"}' [the checkpoint's])",
              [&purpose](const std::string& text) { purpose.pooling = parse_pooler_config(text); });
  group.toggle("--language-model-only", flags.language_model_only, "Leaves the vision tower out");
  group.value("--limit-mm-per-prompt", "JSON", R"(Such as '{"image": 4}' [999])",
              [&flags](const std::string& text) { flags.max_images = parse_image_limit(text); });
  group.text("--mm-processor-kwargs", "JSON", flags.engine.mm_processor_kwargs,
             R"(Such as '{"max_pixels": 1048576}' [the checkpoint's])");
}

void add_engine(CLI::App& app, ModelFlags& flags) {
  add_source(app, flags);
  add_load_format(app, flags);
  add_purpose(app, flags);
  add_device(app, flags);

  EngineOptions& engine = flags.engine;
  Group group(app, kMemory);
  group.value("--max-model-len", "N", "Tokens of prompt and reply [the model's, or the most that fit]",
              [&engine](const std::string& text) {
                if (text != "auto" && text != "-1") engine.max_model_len = parse_count("--max-model-len", text);
              });
  group.count("--max-num-seqs", engine.max_num_seqs, "Sequences at once [GPU: up to 256, CPU: up to 32]",
              {.most = 1 << 16});
  group.count("--max-num-batched-tokens", engine.max_num_batched_tokens, "Tokens in a step [GPU: 8192, CPU: 512]",
              {.most = 1 << 20});
  group.real("--gpu-memory-utilization", engine.gpu_memory_utilization, "Share of the device's memory to use [0.9]");
  group.count("--kv-cache-memory-bytes", engine.kv_cache_memory_bytes, "Size of the KV cache, such as 8G",
              {.most = kLargest});
  group.toggle("--enable-prefix-caching", engine.enable_prefix_caching, "Computes every prompt from its start");
  group.value(
      "--kv-offloading-size", "GIB", "Host memory that a GPU's prefix cache may grow into [a tenth of it]",
      [&engine](const std::string& text) { engine.spill_bytes = parse_gibibytes("--kv-offloading-size", text); });
  group.value("--speculative-config", "auto|none|JSON",
              R"(Such as '{"method": "mtp", "num_speculative_tokens": 2}' [auto])",
              [&engine](const std::string& text) { engine.speculation = parse_speculation(text); });
}

void add_text(CLI::App& app, chat::TextOptions& text) {
  Group group(app, "Text");
  group.text("--tokenizer", "MODEL", text.tokenizer, "Takes the tokenizer and chat template from another model");
  group.toggle("--skip-tokenizer-init", text.skip_tokenizer_init, "Loads no tokenizer: prompts must be token ids");
  group.text("--chat-template", "FILE", text.chat_template, "A Jinja file, or the template itself");
  group.text("--default-chat-template-kwargs", "JSON", text.default_chat_template_kwargs,
             R"(Such as '{"enable_thinking": false}')");
  group.text("--reasoning-parser", "NAME", text.reasoning_parser, "Such as qwen3, or none [by the chat template]");
  group.text("--reasoning-config", "JSON", text.reasoning_config, "Its reasoning_end_str ends a thinking budget");
  group.text("--tool-call-parser", "NAME", text.tool_call_parser, "Such as hermes [by the chat template]");
  group.text("--generation-config", "auto|vllm|DIR", text.generation_config,
             "Sampling defaults: the model's, neutral ones, or a folder's");
  group.text("--override-generation-config", "JSON", text.override_generation_config,
             R"(Such as '{"temperature": 0.5}')");
}

void add_sampling(CLI::App& app, SamplingFlags& sampling, const std::string& title) {
  Group group(app, title);
  group.real("--temperature", sampling.temperature, "0 takes the likeliest token");
  group.count("--top-k", sampling.top_k, "Keeps the N likeliest tokens; 0 keeps all", kFromZero);
  group.real("--top-p", sampling.top_p, "Keeps the likeliest tokens up to this probability");
  group.real("--presence-penalty", sampling.presence_penalty, "Lowers the logits of tokens already written");
  group.count("--seed", sampling.seed, "Makes the run repeatable", {.least = 0, .most = kLargest});
}

void describe(CLI::App& app, Serve& serve) {
  app.description("Serve a model over the OpenAI API");
  Group group(app, "Server");
  group.value("--config", "FILE", "More flags, in YAML; those on the command line win",
              [](const std::string&) { fail("--config can be given only once"); });
  group.text("--host", "ADDRESS", serve.server.host, "0.0.0.0 listens on every interface [127.0.0.1]");
  group.count("--port", serve.server.port, "0 takes a free one", {.least = 0, .most = 65535});
  group.texts("--served-model-name", "NAME", serve.server.served_model_names, "What clients call the model [MODEL]");
  group.texts("--api-key", "KEY", serve.server.api_keys, "Keys that clients must send [VLLM_API_KEY]");
  group.text("--ssl-certfile", "FILE", serve.server.tls.certfile,
             "Serves HTTPS with this PEM certificate and its chain");
  group.text("--ssl-keyfile", "FILE", serve.server.tls.keyfile, "The certificate's key [in the same file]");
  group.texts("--allowed-origins", "ORIGIN", serve.server.allowed_origins,
              "Web pages that may call the server; * is any");
  group.texts("--allowed-hosts", "NAME", serve.server.allowed_hosts, "Host names besides loopback's; * is any");
  group.texts("--allowed-media-domains", "HOST", serve.server.media.allowed_media_domains,
              "The only hosts of image URLs, private ones too [all public ones]");
  group.text("--allowed-local-media-path", "DIR", serve.server.media.allowed_local_media_path,
             "The folder that file: URLs may name [none]");
  group.count("--max-num-queued-reqs", serve.server.max_num_queued_reqs, "Waiting and running, before a 429");
  group.count("--max-num-queued-tokens", serve.server.max_num_queued_tokens,
              "Of prompts that have no output yet, before a 429", {.most = kLargest});
  group.count("--sse-keep-alive-interval", serve.server.sse_keep_alive_interval,
              "Seconds between comments on a silent stream; 0 is never", kFromZero);
  group.text("--root-path", "PATH", serve.server.root_path, "May stand before every path, as behind a proxy");
  group.count("--seed", serve.server.seed, "Seeds the requests that have none, in order of arrival",
              {.least = 0, .most = kLargest});
  group.count("--shutdown-timeout", serve.server.shutdown_timeout, "Seconds that requests get after a signal",
              kFromZero);
  group.toggle("--enable-tokenizer-info-endpoint", serve.server.enable_tokenizer_info_endpoint,
               "Shows the tokenizer's config and the chat template at /tokenizer_info");
  group.toggle("--enable-log-requests", serve.server.enable_log_requests, "Logs each request's id, path and status");
  group.toggle("--enable-per-request-metrics", serve.server.replies.enable_per_request_metrics,
               "Adds timings to completions");
  group.toggle("--enable-force-include-usage", serve.server.replies.enable_force_include_usage,
               "Ends every stream with its usage");
  group.toggle("--trust-request-chat-template", serve.model.text.trust_request_chat_template,
               "Lets a request bring its own chat template");
  group.value("--kv-events-config", "JSON", R"(Tells routers what is cached: '{"enable_kv_cache_events": true}')",
              [&serve](const std::string& text) { serve.kv_events = fleet::parse_kv_events(text); });
  add_engine(app, serve.model);
  add_video_parts(app, serve.model);
  add_text(app, serve.model.text);
  app.footer(R"(Flags are vLLM's. Those that only tune its internals are accepted with a notice; any other is refused.

Examples:
  sluice serve HuggingFaceTB/SmolLM2-135M-Instruct
  sluice serve nvidia/Qwen3.6-27B-NVFP4 --host 0.0.0.0 --api-key secret --max-model-len 128K)");
}

constexpr const char* kModelSampling = "Sampling (by default as the model recommends)";

void describe(CLI::App& app, Complete& complete) {
  app.description("Continue one prompt");
  add_engine(app, complete.model);
  add_text(app, complete.model.text);
  add_sampling(app, complete.sampling, kModelSampling);
  Group group(app, kModelSampling);
  group.text("PROMPT", "", complete.prompt, "Plain text; no chat template is applied");
  group.count("--max-tokens", complete.max_tokens, "The most tokens to write");
  app.footer(R"(Example:
  sluice complete HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is" --temperature 0 --max-tokens 20)");
}

void describe(CLI::App& app, Chat& chat) {
  app.description("Chat in the terminal");
  add_engine(app, chat.model);
  add_text(app, chat.model.text);
  Group(app, "Text").text("--system-prompt", "TEXT", chat.system_prompt, "Opens the conversation");
  add_sampling(app, chat.sampling, kModelSampling);
  Group(app, kModelSampling).count("--max-tokens", chat.max_tokens, "The most tokens in a reply [all that fit]");
  app.footer(std::string(kChatKeys) + R"(

Example:
  sluice chat HuggingFaceTB/SmolLM2-135M-Instruct --system-prompt "Answer in one sentence.")");
}

void describe(CLI::App& app, Video& video) {
  app.description("Make a video with sound");
  add_source(app, video.model);
  add_load_format(app, video.model);
  add_video_parts(app, video.model);
  add_one_device(app, video.model);
  Group group(app, "Video (by default as the model recommends)");
  group.text("PROMPT", "", video.prompt, "What is to be seen and heard");
  group.text("-o,--output", "FILE", video.output, "The MP4 file; an older one stays until the new one is whole");
  group.text("--first-frame", "FILE", video.first_frame, "A PNG, JPEG or WebP image to start from");
  group.text("--last-frame", "FILE", video.last_frame, "One to end on");
  group.text("--size", "WxH", video.size, "In pixels, such as 1344x768");
  group.text("--aspect-ratio", "W:H", video.aspect_ratio, "In place of a size, such as 9:16");
  group.real("--seconds", video.seconds, "Rounded up to a length that the model can make");
  group.count("--num-frames", video.frames, "The same, in frames");
  group.count("--num-inference-steps", video.steps, "Fewer are faster and rougher");
  group.real("--flow-shift", video.video_shift, "Of the pictures' noise schedule");
  group.real("--audio-flow-shift", video.audio_shift, "Of the sound's");
  group.count("--seed", video.seed, "Makes the run repeatable", {.least = 0, .most = kLargest});
  app.footer(R"(It needs FFmpeg.

Example:
  sluice video MiniMaxAI/MiniMax-H3 "Rain drums on a tin roof at dusk" --seconds 5 -o rain.mp4)");
}

void describe(CLI::App& app, Pull& pull) {
  app.description("Download a model and print its folder");
  add_source(app, pull.model);
  app.footer("Example:\n  sluice pull Qwen/Qwen3.5-0.8B");
}

void describe(CLI::App& app, Explain& explain) {
  app.description("Print the plan of a step: kernels, dtypes, bytes and the bound");
  Group group(app, "Step");
  group.count("--batch", explain.batch, "Sequences that decode [1, or 0 with --prefill]",
              {.least = 0, .most = 1 << 16});
  group.count("--prefill", explain.prefill, "Tokens of a prompt", {.least = 0, .most = 1 << 20});
  group.count("--context", explain.context, "Tokens before the step [1024, or 0 for a prompt alone]",
              {.least = 0, .most = 1 << 30});
  group.toggle("--json", explain.json, "Prints every launch, as JSON");
  add_source(app, explain.model);
  add_device(app, explain.model);
  app.footer(R"(It needs only config.json. --device cuda plans for an H100 on any machine.

Examples:
  sluice explain nvidia/Qwen3.6-27B-NVFP4 --device cuda --batch 32
  sluice explain Qwen/Qwen3.5-0.8B --prefill 8K --json)");
}

void describe(CLI::App& app, Bench& bench) {
  app.description("Measure a server of its own, or any OpenAI-style server");
  Group group(app, "Measures");
  group.text("--measure", "LIST", bench.measures, "Of the measures below [decode-1,prefill-1024]");
  group.toggle("--profile", bench.profile, "Times each launch of the plan, without a server");
  group.toggle("--json", bench.json, "Prints JSON");
  constexpr Range kClients{.most = 4096};
  constexpr Range kTokens{.most = 1 << 24};
  group.count("--prompt-tokens", bench.prompt_tokens, "Of each prompt in decode-N and serve", kTokens);
  group.count("--steps", bench.steps, "Timed in decode-N", kTokens);
  group.count("--repeats", bench.repeats, "Of prefill-N, agent-N and each profiled step");
  group.count("--turn-tokens", bench.turn_tokens, "That a turn adds in agent-N", kTokens);
  group.count("--output-tokens", bench.output_tokens, "Of each request in serve", kTokens);
  group.count("--requests", bench.requests, "In serve", kTokens);
  group.count("--concurrency", bench.concurrency, "Requests at a time in serve", kClients);
  Group remote(app, "Another server");
  remote.text("--url", "URL", bench.url, "Such as http://127.0.0.1:8000; MODEL is then its name there");
  remote.text("--api-key", "KEY", bench.api_key, "[VLLM_API_KEY]");
  remote.count("--vocab-size", bench.vocab_size, "Prompts use ids below this [32000]");
  add_sampling(app, bench.sampling, "Sampling (greedy by default)");
  add_engine(app, bench.model);
  add_video_parts(app, bench.model);
  Group(app, kModel).toggle("--skip-tokenizer-init", bench.model.text.skip_tokenizer_init, "Loads no tokenizer");
  app.footer(R"(decode-N    ms per step while N sequences decode
mtpK-N      the same with K MTP drafts for each
json-N      decode-N under a JSON schema, beside free text
prefill-N   ms to the first token of one prompt of N tokens
agent-N     ms to the first token of a turn that continues a conversation of N tokens
stall-N     the longest wait of a stream for a token, in ms, while a prompt of N tokens is read
serve       output tokens a second under load
serve-N     the same with N clients; sweep-N is serve-1, serve-2, serve-4 and so on up to N
busy-N      the percentage of serve-N for which the device has a step to run
denoise-N   seconds for one step of a video model on a clip of N seconds
start       seconds from launch to the first token; always given for a server of its own

Examples:
  sluice bench nvidia/Qwen3.6-27B-NVFP4 --load-format dummy --measure decode-1,decode-32,prefill-8192,serve
  sluice bench nvidia/Qwen3.6-27B-NVFP4 --load-format dummy --profile --measure decode-8
  sluice bench --url http://127.0.0.1:8000 --measure serve --json)");
}

std::vector<std::string> model_flags(const CLI::App& from) {
  std::vector<std::string> flags;
  for (const CLI::Option* option : from.get_options()) {
    const std::string& group = option->get_group();
    if (group != kModel && group != kDevice && group != kMemory) continue;
    if (option->count() == 0 || !option->nonpositional() || option->check_lname("model")) continue;
    flags.push_back(option->get_name() + (option->get_items_expected() > 0 ? "=" + option->results().back() : ""));
  }
  return flags;
}

std::vector<std::string> listed_flags(const CLI::App& app) {
  std::vector<std::string> flags;
  for (const CLI::Option* option : app.get_options()) {
    if (!option->get_group().empty() && !option->get_lnames().empty())
      flags.push_back("--" + option->get_lnames().front());
  }
  return flags;
}

void refuse_extras(const CLI::App& app) {
  for (const std::string& extra : app.remaining()) {
    if (extra == "--") continue;
    if (!extra.starts_with('-')) fail("unexpected argument '{}'; see `sluice {} --help`", extra, app.get_name());
    const std::string flag = extra.substr(0, extra.find('='));
    fail("{} is not supported{}; `sluice {} --help` lists the flags", flag, suggestion(flag, listed_flags(app)),
         app.get_name());
  }
}

void require_one_model(const CLI::App& app, const ModelFlags& flags) {
  if (app.count("MODEL") > 0 && app.count("--model") > 0) fail("name the model once: as MODEL or with --model");
  if (flags.model.empty()) {
    fail("name a model before the flags, as a folder or a Hugging Face id: `sluice {} MODEL`", app.get_name());
  }
}

// Each `finish` checks what CLI11 cannot, and fills in what no single flag gives.
void finish(const CLI::App& app, const auto& command) { require_one_model(app, command.model); }

void finish(const CLI::App& app, Serve& serve) {
  require_one_model(app, serve.model);
  serve.server.model = serve.model.model;
  serve.server.max_images = serve.model.max_images.value_or(serve.server.max_images);
  serve.model.purpose.images =
      !serve.model.language_model_only && serve.server.max_images > 0 && !serve.model.text.skip_tokenizer_init;
  if (app.count("--ssl-certfile") > 0 && serve.server.tls.certfile.empty()) fail("--ssl-certfile must not be empty");
  if (env("VLLM_BATCH_INVARIANT") == "1")
    fail("VLLM_BATCH_INVARIANT is not supported: a step's size chooses its kernels");
  if (const auto key = env("VLLM_API_KEY"); key && serve.server.api_keys.empty()) serve.server.api_keys = {*key};
  if (const auto seconds = env("VLLM_IMAGE_FETCH_TIMEOUT")) {
    serve.server.media.timeout =
        std::chrono::seconds(parse_count("VLLM_IMAGE_FETCH_TIMEOUT", *seconds, {.most = 3600}));
  }
  const std::filesystem::path& media = serve.server.media.allowed_local_media_path;
  if (!media.empty() && !std::filesystem::is_directory(media))
    fail("--allowed-local-media-path {} is no folder", media.string());
}

// After --model, the prompt arrives in MODEL's place.
void require_model_and_prompt(const CLI::App& app, std::string& prompt) {
  if (app.count("MODEL") == 0 || (app.count("--model") > 0) == (app.count("PROMPT") > 0)) {
    fail("write `sluice {} MODEL PROMPT`", app.get_name());
  }
  if (app.count("--model") > 0) prompt = app.get_option("MODEL")->results().back();
}

void finish(const CLI::App& app, Complete& complete) { require_model_and_prompt(app, complete.prompt); }

void finish(const CLI::App& app, Video& video) {
  require_model_and_prompt(app, video.prompt);
  if (video.output.empty()) fail("name the file to write, as in -o out.mp4");
}

void finish(const CLI::App& app, Bench& bench) {
  if (bench.url.empty()) require_one_model(app, bench.model);
  bench.serve_flags = model_flags(app);
  if (bench.api_key.empty()) bench.api_key = env("VLLM_API_KEY").value_or("");
}

template <typename Chosen>
void add_command(CLI::App& root, const std::string& name, std::optional<Command>& chosen) {
  const auto command = std::make_shared<Chosen>();
  CLI::App* app = root.add_subcommand(name)->group("Commands")->allow_extras();
  describe(*app, *command);
  app->callback([app, command, &chosen] {
    refuse_extras(*app);
    finish(*app, *command);
    chosen = *command;
  });
}

}  // namespace

std::optional<Command> parse_arguments(const std::vector<std::string>& arguments) {
  CLI::App app("Sluice serves language models as `vllm serve` does, from one program that starts in seconds.",
               "sluice");
  app.set_version_flag("--version", "sluice " SLUICE_VERSION);
  app.get_formatter()->column_width(38);
  app.get_formatter()->label("SUBCOMMAND", "COMMAND");
  app.require_subcommand(0, 1);

  std::optional<Command> chosen;
  add_command<Serve>(app, "serve", chosen);
  add_command<Chat>(app, "chat", chosen);
  add_command<Complete>(app, "complete", chosen);
  add_command<Video>(app, "video", chosen);
  add_command<Pull>(app, "pull", chosen);
  add_command<Explain>(app, "explain", chosen);
  add_command<Bench>(app, "bench", chosen);
  app.footer(R"(Examples:
  sluice serve HuggingFaceTB/SmolLM2-135M-Instruct
  sluice chat Qwen/Qwen3.5-0.8B
  sluice serve --help)");

  std::vector<std::string> reversed = gather_dotted_flags(translate_vllm_flags(arguments));
  if (reversed.empty() || reversed.front() == "help") {
    std::erase(reversed, "help");
    reversed.emplace_back("--help");
  }
  std::ranges::reverse(reversed);
  try {
    app.parse(reversed);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ArgumentMismatch& error) {
    const std::string_view message = error.what();
    if (!message.ends_with(" missing")) throw;
    fail("{} needs a value", message.substr(0, message.find(':')));
  } catch (const CLI::ExtrasError&) {
    fail("'{}' is not a command; `sluice --help` lists them", arguments.front());
  }
  if (!chosen) fail("name a command; `sluice --help` lists them");
  return chosen;
}

}  // namespace sluice::cli
