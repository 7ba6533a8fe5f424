#pragma once

#include <functional>
#include <stop_token>
#include <string>

#include "diffusion/pipeline.h"

// MP4 files with H.264 pictures and AAC sound, made by the program ffmpeg.
namespace sluice::diffusion {

// Encodes one small frame. Throws Error if FFmpeg is missing or lacks an encoder.
void require_ffmpeg();

// Runs a job and returns its file. All that FFmpeg reads and writes is in memory, so a job that fails, is cancelled or
// is killed leaves nothing behind.
std::string generate_mp4(const Pipeline& pipeline, const Request& request,
                         const std::function<void(const Progress&)>& report, const std::stop_token& stop);

}  // namespace sluice::diffusion
