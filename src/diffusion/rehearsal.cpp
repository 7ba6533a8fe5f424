#include "diffusion/rehearsal.h"

#include "diffusion/repertoire.h"
#include "diffusion/transformer.h"

namespace sluice::diffusion {

Rehearsal rehearse(const std::filesystem::path& folder, const Backend& backend, const Precision& precision,
                   const PipelineOptions& options, std::string_view overrides, const Request& request,
                   int prompt_rows) {
  const Release release(folder, options);
  const Transformer transformer(release, overrides);
  const Job job = Repertoire(release, transformer.patch()).resolve(request);
  const Runner runner{backend, precision};
  const Packing packing(std::vector(prompt_rows, RowType::text), {}, job.extent);
  Noise noise(request.seed);
  Rehearsal rehearsal{transformer.program_for(runner, noise.draw(int64_t{prompt_rows} * transformer.prompt_width())),
                      Transformer::step_for(packing, Latents(transformer.patch(), job.extent, {}, noise))};
  rehearsal.step.conditions = transformer.modulation().for_steps(runner, {job.times().data(), 1}).front();
  return rehearsal;
}

}  // namespace sluice::diffusion
