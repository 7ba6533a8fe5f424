#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/announcer.h"

// Tells routers such as llm-d's and Dynamo's what the prefix cache holds, in vLLM's format.
namespace sluice::fleet {

// The keys of vLLM's --kv-events-config.
struct KvEventsOptions {
  std::string endpoint = "tcp://*:5557";
  std::string replay_endpoint;
  std::string topic;
  int buffer_steps = 10'000;
  int hwm = 100'000;
  int max_queue_size = 100'000;
};

// Nothing unless it turns the events on.
std::optional<KvEventsOptions> parse_kv_events(const std::string& json);

class KvEvents {
 public:
  // Opens each replica's sockets, on ports that count up from those of the options.
  KvEvents(const KvEventsOptions& options, int replicas);
  ~KvEvents();

  // From any thread. It never waits for the network.
  void publish(CacheEvent event);

 private:
  class Publisher;
  std::vector<std::unique_ptr<Publisher>> publishers_;
};

}  // namespace sluice::fleet
