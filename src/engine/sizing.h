#pragma once

#include "engine/options.h"
#include "engine/scheduler.h"
#include "models/model.h"
#include "runtime/backend.h"

// Decides what an executor is built for, before anything is allocated.
namespace sluice {

// How much of the device's memory an executor may take.
int64_t usable_bytes(const Hardware& hardware, const EngineOptions& options);

// What the options and the device's defaults ask for, whatever the memory. `pages` is left 0.
Capacity wanted_capacity(Device device, int max_positions, const EngineOptions& options);

// Shrinks what the options leave open until it fits, and gives the remaining memory to the KV cache. Throws Error with
// the remedy if the model, or something that the options fix, cannot fit. `window` is as Program::window.
Capacity fit_capacity(Capacity wanted, MemoryNeeds needs, const Hardware& hardware, const EngineOptions& options,
                      int window = 0);

// The sizes that the model's tower takes, if it has one.
std::optional<image::Bounds> image_bounds(const Model& model, const EngineOptions& options);

// Both of the first two, with room for a tower, and with the memory plan logged in a line.
Capacity plan_capacity(const Model& model, const Backend& backend, const Precision& precision,
                       const EngineOptions& options);

// How much prefill the device computes in the time that a stream may be kept waiting. Empty if its speed is unknown.
std::optional<StallLimit> plan_stall_limit(const Program& program, const Backend& backend, const Precision& precision,
                                           const Capacity& capacity);

// The stall limit, the drafters and, unless the options turn it off, what the prefix cache weighs its entries by.
SchedulingOptions plan_scheduling(const Program& program, const Backend& backend, const Precision& precision,
                                  const Capacity& capacity, const EngineOptions& options);

}  // namespace sluice
