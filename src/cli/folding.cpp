#include "cli/folding.h"

#include <algorithm>
#include <map>

namespace sluice::cli {
namespace {

// What follows the first number among the label's dotted parts.
std::string without_layer(const std::string& label) {
  for (size_t dot = label.find('.'); dot != std::string::npos; dot = label.find('.', dot + 1)) {
    const size_t end = label.find_first_not_of("0123456789", dot + 1);
    if (end != std::string::npos && end > dot + 1 && label[end] == '.') return label.substr(end + 1);
  }
  return label;
}

constexpr double kFp8Speedup = 1280.0 / 675;  // over bf16, as an H100 sustains them

double seconds_at(double amount, double speed) { return speed > 0 ? amount / speed : 0; }

}  // namespace

void Cost::add(const Launch& launch, const Hardware& hardware, double measured) {
  ++launches;
  weight_bytes += launch.weight_bytes;
  for (const Traffic& part : launch.traffic) (part.is_state() ? state_bytes : activation_bytes) += part.bytes;
  flops += launch.flops;
  const bool fp8 = std::ranges::count(launch.traffic, Role::fp8_prefill, &Traffic::role) > 0;
  bound_seconds += std::max(seconds_at(static_cast<double>(launch.bytes()), hardware.bytes_per_second),
                            seconds_at(launch.flops, hardware.flops_per_second * (fp8 ? kFp8Speedup : 1)));
  seconds += measured;
}

void FoldedPlan::add(const Plan& plan, const Hardware& hardware, std::span<const double> seconds) {
  std::map<std::pair<std::string, std::string>, int> parts;
  for (size_t i = 0; i < plan.launches.size(); ++i) {
    const Launch& launch = plan.launches[i];
    const std::string op = without_layer(launch.label);
    const int part = parts[{launch.label, launch.kernel}]++;
    auto fold = std::ranges::find_if(folds, [&](const Fold& other) {
      return other.op == op && other.part == part && other.first.kernel == launch.kernel;
    });
    if (fold == folds.end()) fold = folds.insert(fold, {op, part, launch});
    for (Cost* cost : {&fold->cost, &total}) cost->add(launch, hardware, seconds.empty() ? 0 : seconds[i]);
  }
}

}  // namespace sluice::cli
