#include "text/jinja/builtin.h"

#include <algorithm>
#include <ctime>
#include <string>

#include "text/jinja/containers.h"
#include "text/jinja/printing.h"

namespace sluice::jinja {
namespace {

Value range(const Call& call) {
  constexpr int64_t kLongest = 100'000;  // the sandbox's MAX_RANGE
  const auto [first, second, third] = call.arguments.bind("start", "stop", "step");
  const int64_t start = second.is(Kind::absent) ? 0 : first.as_index();
  const int64_t stop = second.or_else(first).as_index();
  const int64_t step = third.or_else(integer(1)).as_index();
  if (step == 0) fail("a range's step cannot be zero");
  std::vector<Value> numbers;
  for (int64_t i = start; step > 0 ? i < stop : i > stop; i += step) {
    if (numbers.size() == kLongest) fail("a range has more than {} items", kLongest);
    numbers.push_back(integer(i));
  }
  return call.heap.sequence(numbers, Kind::range);
}

template <Kind kind>
Value mapping(const Call& call) {
  Heap& heap = call.heap;
  const Value result = heap.dict(kind);
  if (const Value source = call.arguments.at(0); !source.is(Kind::absent)) {
    for (const Value& pair : iterate(heap, source.is(Kind::dict) ? pairs(heap, *source.dict, Kind::list) : source)) {
      const Items parts = iterate(heap, pair);
      if (parts.size() != 2) pair.is_not("a pair");
      store(heap, *result.dict, parts[0], parts[1]);
    }
  }
  for (const Entry& entry : call.arguments.named) store(heap, *result.dict, entry.key, entry.value);
  return result;
}

Value raise_exception(const Call& call) {
  throw Raised(std::string(to_string(call.heap, call.arguments.bind("message")[0])));
}

Value strftime_now(const Call& call) {
  const std::string pattern(call.arguments.bind("format")[0].as_text());
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  call.heap.claim(16 * pattern.size() + 256);
  std::string result(16 * pattern.size() + 256, '\0');
  result.resize(std::strftime(result.data(), result.size(), pattern.c_str(), &local));
  return call.heap.text(result);
}

constexpr Builtin kGlobals[] = {
    {"dict", mapping<Kind::dict>},        {"namespace", mapping<Kind::name_space>},
    {"raise_exception", raise_exception}, {"range", range},
    {"strftime_now", strftime_now},
};

}  // namespace

Value Arguments::find(std::string_view name) const {
  const auto found =
      std::find_if(named.begin(), named.end(), [&](const Entry& entry) { return entry.key.text == name; });
  return found == named.end() ? Value{} : found->value;
}

void Arguments::match(std::span<const std::string_view> parameters, std::span<Value> values) const {
  if (positional.size() > values.size())
    fail("a call has {} arguments, of at most {}", positional.size(), values.size());
  std::copy(positional.begin(), positional.end(), values.begin());
  for (const Entry& entry : named) {
    const size_t index = std::find(parameters.begin(), parameters.end(), entry.key.text) - parameters.begin();
    if (index == values.size() || index < positional.size()) fail("the argument '{}' is not expected", entry.key.text);
    values[index] = entry.value;
  }
}

const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name) {
  const auto found = std::find_if(table.begin(), table.end(), [&](const Builtin& entry) { return entry.name == name; });
  return found == table.end() ? nullptr : &*found;
}

const Builtin* find_global(std::string_view name) { return find_builtin(kGlobals, name); }

}  // namespace sluice::jinja
