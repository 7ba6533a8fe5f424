#include "capi/service.h"

#include <utility>

namespace sluice::capi {
namespace {

using server::Field;

// VLLM_API_KEY is meant for a server's clients.
server::ServerOptions without_keys(server::ServerOptions options) {
  options.api_keys.clear();
  return options;
}

[[noreturn]] void throw_failure(int status, const Field& body) {
  const std::string& message = body["error"]["message"].string();
  if (status == 429) throw Busy(message);
  if (status >= 400 && status < 500) throw BadRequest({}, message);
  throw Error(message);
}

}  // namespace

Service::Service(const cli::Serve& flags)
    : options_(without_keys(flags.server)),
      access_(options_, /*on_loopback=*/true),
      loaded_(flags.model),
      router_(options_, access_, loaded_.engine(), loaded_.text()) {
  if (flags.kv_events) fail("--kv-events-config is only for `sluice serve`: leave it out");
}

Exchange::Exchange(std::shared_ptr<Service> service, const http::Request& request)
    : service_(std::move(service)), response_(service_->handler().handle(request, [this] { wake(); })) {
  while (const auto later = std::move(response_.later)) {
    std::unique_lock lock(wake_mutex_);
    wakes_.wait_until(lock, response_.later_by, [this] { return std::exchange(woken_, false); });
    lock.unlock();
    response_ = later();
  }
  if (response_.status != 200) throw_failure(response_.status, Field::parse(response_.body));
}

std::optional<Field> Exchange::next() {
  std::unique_lock lock(mutex_);
  while (!cancelled_) {
    if (std::optional<Field> event = take_event()) {
      if ((*event)["error"]) throw_failure(response_.status, *event);
      return event;
    }
    if (!response_.source) return std::nullopt;
    lock.unlock();
    await_wake();
    lock.lock();
    if (response_.source && response_.source->pull(response_)) response_.source.reset();
  }
  throw Cancelled();
}

void Exchange::cancel() {
  const std::lock_guard lock(mutex_);
  cancelled_ = true;
  response_.source.reset();
  wake();
}

void Exchange::wake() {
  const std::lock_guard lock(wake_mutex_);
  woken_ = true;
  wakes_.notify_one();
}

void Exchange::await_wake() {
  std::unique_lock lock(wake_mutex_);
  wakes_.wait(lock, [this] { return std::exchange(woken_, false); });
}

std::optional<Field> Exchange::take_event() {
  constexpr std::string_view kStart = "data: ", kEnd = "\n\n", kLast = "data: [DONE]";
  std::string_view rest = std::string_view(response_.body).substr(taken_);
  if (rest.empty() || rest.starts_with(kLast)) {
    response_.body.clear();
    taken_ = 0;
    return std::nullopt;
  }
  if (!response_.streamed) return Field::parse(std::exchange(response_.body, {}));
  rest = rest.substr(0, rest.find(kEnd));
  taken_ += rest.size() + kEnd.size();
  return Field::parse(rest.substr(kStart.size()));
}

}  // namespace sluice::capi
