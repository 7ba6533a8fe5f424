#pragma once

#include "server/dialect.h"
#include "server/http.h"
#include "server/metrics.h"

namespace sluice::server {

// Runs a VectorJob and turns its results into an HTTP response.
class VectorSource final : public http::Source {
 public:
  VectorSource(VectorJob job, Engine& engine, Metrics& metrics, Metrics::Clock::time_point arrival, http::Wake wake);

  bool pull(http::Response& response) override;
  bool busy() const override { return slow_to_write_; }

 private:
  bool slow_to_write_;
  chat::Vectors vectors_;
  Metrics::VectorObserver observer_;
  decltype(VectorJob::write) write_;
};

}  // namespace sluice::server
