#include "fleet/kv_events.h"

#include <charconv>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "fleet/zmq.h"

namespace sluice::fleet {
namespace {

constexpr const char* kFlag = "--kv-events-config";
constexpr std::chrono::milliseconds kReplayDelay{50};
constexpr uint64_t kEndOfReplay = ~uint64_t{0};

std::string big_endian(uint64_t number) {
  std::string bytes(sizeof number, '\0');
  for (auto byte = bytes.rbegin(); byte != bytes.rend(); ++byte, number >>= 8) *byte = static_cast<char>(number);
  return bytes;
}

std::string endpoint_of(const std::string& first, int replica) {
  if (replica == 0) return first;
  const size_t digits = first.rfind(':') + 1;
  int port = 0;
  std::from_chars(first.data() + digits, first.data() + first.size(), port);
  if (!first.starts_with("tcp://") || port == 0) fail("{}: replicas need a TCP port, which {} lacks", kFlag, first);
  return first.substr(0, digits) + std::to_string(port + replica);
}

// vLLM's rule, by which llm-d's pods call their router.
bool is_own_address(const std::string& endpoint) {
  return endpoint.starts_with("ipc://") || endpoint.find('*') != std::string::npos ||
         endpoint.find("::") != std::string::npos;
}

// As in vLLM, the first tier is called GPU on any device.
Json json_of(const CacheEvent& event) {
  const char* medium = event.spilled ? "CPU" : "GPU";
  switch (event.kind) {
    case CacheEvent::Kind::stored:
      return {{"type", "BlockStored"},
              {"block_hashes", event.blocks},
              {"parent_block_hash", event.parent ? Json(*event.parent) : Json()},
              {"token_ids", event.tokens},
              {"block_size", kPageTokens},
              {"lora_id", nullptr},
              {"medium", medium},
              {"lora_name", nullptr}};
    case CacheEvent::Kind::removed:
      return {{"type", "BlockRemoved"}, {"block_hashes", event.blocks}, {"medium", medium}};
    default: return {{"type", "AllBlocksCleared"}};
  }
}

}  // namespace

std::optional<KvEventsOptions> parse_kv_events(const std::string& json) {
  const Json config = parse_json(json, kFlag);
  if (!config.is_object()) fail("{} takes a JSON object", kFlag);
  KvEventsOptions options;
  bool enabled = false;
  std::string publisher = "zmq";
  const std::map<std::string_view, std::string*> texts{{"endpoint", &options.endpoint},
                                                       {"replay_endpoint", &options.replay_endpoint},
                                                       {"topic", &options.topic},
                                                       {"publisher", &publisher}};
  const std::map<std::string_view, int*> counts{
      {"buffer_steps", &options.buffer_steps}, {"hwm", &options.hwm}, {"max_queue_size", &options.max_queue_size}};
  for (const auto& [key, value] : config.items()) {
    if (value.is_null()) continue;
    if (key == "enable_kv_cache_events") {
      if (!value.is_boolean()) fail("{}: {} must be true or false", kFlag, key);
      enabled = value.get<bool>();
    } else if (texts.contains(key)) {
      if (!value.is_string()) fail("{}: {} must be a string", kFlag, key);
      *texts.at(key) = value.get<std::string>();
    } else if (counts.contains(key)) {
      if (!value.is_number_integer() || value < 1 || value > INT32_MAX) fail("{}: {} must be a count", kFlag, key);
      *counts.at(key) = value.get<int>();
    } else {
      fail("{}: the key '{}' is not supported", kFlag, key);
    }
  }
  if (publisher != "zmq" && publisher != "null") fail("{}: the publisher must be zmq or null", kFlag);
  return enabled && publisher == "zmq" ? std::optional(options) : std::nullopt;
}

// Sends whatever has gathered as one numbered batch, and keeps the last batches for a subscriber that missed some.
class KvEvents::Publisher {
 public:
  Publisher(const KvEventsOptions& options, int replica)
      : options_(options), replica_(replica), socket_(ZmqSocket::Kind::publisher, options.hwm) {
    const std::string endpoint = endpoint_of(options.endpoint, replica);
    if (is_own_address(endpoint)) {
      log::info("Publishing KV events at {}", socket_.bind(endpoint));
    } else {
      socket_.connect(endpoint);
      log::info("Sending KV events to {}", endpoint);
    }
    if (!options.replay_endpoint.empty()) {
      replay_.emplace(ZmqSocket::Kind::router, std::max(options.hwm, options.buffer_steps));
      replay_->bind(endpoint_of(options.replay_endpoint, replica));
    }
    thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
  }

  // A router that missed a removal would go on trusting the block, so an overflow makes it forget all.
  void post(CacheEvent event) {
    const std::lock_guard lock(mutex_);
    if (std::ssize(queue_) >= options_.max_queue_size) queue_ = {{.kind = CacheEvent::Kind::cleared}};
    queue_.push_back(std::move(event));
    posted_.notify_one();
  }

 private:
  struct Batch {
    std::string number, payload;
  };

  void run(const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      std::unique_lock lock(mutex_);
      posted_.wait_for(lock, stop, replay_ ? kReplayDelay : std::chrono::hours(1), [&] { return !queue_.empty(); });
      const std::vector<CacheEvent> events = std::exchange(queue_, {});
      lock.unlock();
      if (!events.empty()) send(events);
      if (replay_) replay(replay_->receive({}));
    }
  }

  void send(const std::vector<CacheEvent>& events) {
    const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
    Json batch = Json::array({now.count(), Json::array(), replica_});
    for (const CacheEvent& event : events) batch[1].push_back(json_of(event));
    Batch& sent = kept_.emplace_back(Batch{big_endian(batches_++)});
    Json::to_msgpack(batch, sent.payload);
    socket_.send({options_.topic, sent.number, sent.payload});
    if (std::ssize(kept_) > (replay_ ? options_.buffer_steps : 0)) kept_.pop_front();
  }

  // A request is the client's identity, an empty frame, and the first number that it wants.
  void replay(const std::vector<std::string>& request) {
    if (request.size() != 3 || request[2].size() != sizeof(uint64_t)) return;
    for (const Batch& batch : kept_) {
      if (batch.number >= request[2]) replay_->send({request[0], "", options_.topic, batch.number, batch.payload});
    }
    replay_->send({request[0], "", "", big_endian(kEndOfReplay), ""});
  }

  KvEventsOptions options_;
  int replica_;
  ZmqSocket socket_;
  std::optional<ZmqSocket> replay_;
  uint64_t batches_ = 0;
  std::deque<Batch> kept_;

  std::mutex mutex_;
  std::condition_variable_any posted_;
  std::vector<CacheEvent> queue_;
  std::jthread thread_;
};

KvEvents::KvEvents(const KvEventsOptions& options, int replicas) {
  for (int i = 0; i < replicas; ++i) publishers_.push_back(std::make_unique<Publisher>(options, i));
}

KvEvents::~KvEvents() = default;

void KvEvents::publish(CacheEvent event) {
  Publisher& publisher = *publishers_[event.replica];
  publisher.post(std::move(event));
}

}  // namespace sluice::fleet
