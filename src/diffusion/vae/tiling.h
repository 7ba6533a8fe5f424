#pragma once

#include <vector>

// The video autoencoder works on overlapping tiles, which are blended. The release's frames are made so, and it has no
// setting for their size.
namespace sluice::diffusion::vae {

constexpr int kTileSide = 256, kLeastOverlap = 64;  // in pixels

// Where a tile lies along one axis, in latents.
struct TileSpan {
  int start = 0, size = 0;
  int overlap = 0;    // with the tile before
  int kept = 0;       // up to where the next begins
  int next_kept = 0;  // the same of that one
};

struct Tile {
  TileSpan down, across;

  // The weight of each of its points in the blend, at `scale` points along a latent's side: [lines, columns].
  std::vector<float> shares(int scale) const;
};

// Tiles of one size that cover a frame of latents with `side` pixels.
std::vector<Tile> tiles_of(int height, int width, int side);

}  // namespace sluice::diffusion::vae
