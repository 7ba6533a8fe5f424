#pragma once

#include <memory>
#include <vector>

#include "server/dialect.h"
#include "server/http.h"
#include "server/metrics.h"

namespace sluice::server {

// Runs a Job and turns its events into an HTTP response, streamed or whole.
class ReplySource final : public http::Source {
 public:
  struct Setting {
    Engine& engine;
    const chat::TextModel& text;
    Metrics& metrics;
    Metrics::Clock::time_point arrival;
    ErrorWriter write_error;
  };

  ReplySource(Job job, const Setting& setting, http::Wake wake);

  bool pull(http::Response& response) override;
  bool busy() const override;

 private:
  void write(http::Response& response);

  chat::Generation generation_;
  Metrics::Observer observer_;
  std::unique_ptr<ReplyWriter> writer_;
  ErrorWriter write_error_;
  std::vector<chat::Event> sums_;  // of a whole reply's choices
  int64_t unwritten_;              // tokens and log probabilities that have been decoded, or that may be echoed
};

}  // namespace sluice::server
