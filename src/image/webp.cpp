#include <webp/demux.h>

#include <memory>

#include "base/error.h"
#include "image/codecs.h"

namespace sluice::image {

// The decoder of animations also reads still images.
Decoded decode_webp(std::string_view file) {
  const auto require = [](bool sound) {
    if (!sound) fail("it is a damaged WebP file");
  };
  const WebPData data{reinterpret_cast<const uint8_t*>(file.data()), file.size()};
  int width = 0, height = 0;
  require(WebPGetInfo(data.bytes, data.size, &width, &height) != 0);
  check_size(width, height);

  const std::unique_ptr<WebPAnimDecoder, void (*)(WebPAnimDecoder*)> codec(WebPAnimDecoderNew(&data, nullptr),
                                                                           WebPAnimDecoderDelete);
  WebPAnimInfo info{};
  uint8_t* rgba = nullptr;
  int timestamp = 0;
  require(codec && WebPAnimDecoderGetInfo(codec.get(), &info) != 0);
  require(static_cast<int>(info.canvas_width) == width && static_cast<int>(info.canvas_height) == height);
  require(WebPAnimDecoderGetNext(codec.get(), &rgba, &timestamp) != 0);

  Decoded decoded{over_white({rgba, size_t{4} * width * height}, width, height)};
  if (WebPChunkIterator exif; WebPDemuxGetChunk(WebPAnimDecoderGetDemuxer(codec.get()), "EXIF", 1, &exif) != 0) {
    decoded.exif.assign(exif.chunk.bytes, exif.chunk.bytes + exif.chunk.size);
    WebPDemuxReleaseChunkIterator(&exif);
  }
  return decoded;
}

}  // namespace sluice::image
