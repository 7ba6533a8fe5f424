#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "chat/text_model.h"
#include "engine/engine.h"
#include "image/source.h"
#include "server/tls.h"

namespace sluice::diffusion {
class Pipeline;
}

namespace sluice::server {

// Named after vLLM's flags, like the next.
struct ReplyOptions {
  bool enable_force_include_usage = false;
  bool enable_per_request_metrics = false;
};

struct ServerOptions {
  std::string host = "127.0.0.1";
  int port = 8000;                               // 0 takes a free one, which the log names
  std::string model;                             // as the user gave it
  std::vector<std::string> served_model_names;   // replies carry the first; empty: `model`
  std::vector<std::string> api_keys;             // empty: no key is needed
  std::vector<std::string> allowed_origins;      // web pages that may call the server; "*" is any
  std::vector<std::string> allowed_hosts;        // names in the Host header, besides loopback's; "*" is any
  int max_num_queued_reqs = 8192;                // choices waiting or running, from which on a request gets 429
  std::optional<int64_t> max_num_queued_tokens;  // the same for the prompt tokens of those that have no output yet
  int sse_keep_alive_interval = 15;              // seconds; 0 is never
  int shutdown_timeout = 30;                     // seconds that running requests get after a signal
  bool enable_tokenizer_info_endpoint = false;   // it shows the chat template
  bool enable_log_requests = false;
  std::string root_path;         // may stand before every path
  std::optional<uint64_t> seed;  // from which requests without one get theirs, in order of arrival
  int max_images = 999;          // of a prompt
  image::SourceOptions media;
  ReplyOptions replies;
  http::TlsOptions tls;
};

class Server {
 public:
  // Takes the port, so that a clash shows before the model loads. Clients that come early wait for run().
  explicit Server(ServerOptions options);
  ~Server();

  // Serves on the calling thread until SIGINT or SIGTERM.
  void run(Engine& engine, const chat::TextModel& text);
  void run(const diffusion::Pipeline& pipeline);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace sluice::server
