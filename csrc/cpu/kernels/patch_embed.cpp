// Patch embedding, on the dense product. A patch is a row of C * Ph * Pw pixels in (channel, row, column)
// order. The product gathers a block of them at a time, so the full matrix of patches never exists.
#include "cpu/kernels/patch_embed.h"

#include <numeric>
#include <optional>

#include "cpu/engine/parallel.h"
#include "cpu/product/blocked.h"

namespace vitfast::VITFAST_ISA {
namespace {

constexpr int64_t kScatteredPatches = 96;

// An image batch, or its gradient, seen as a matrix with one patch a row, after `skipped` of them.
struct Patches final : Gather {
  Patches(const PatchEmbed& problem, const View& images, int64_t skipped = 0)
      : images(images),
        skipped(skipped),
        height(problem.patch_height),
        width(problem.patch_width),
        across(images.size[3] / width),
        per_image(images.size[2] / height * across),
        count(images.size[0] * per_image) {}

  // Calls `body(span, offset, length)` for each run of pixels among values [first, first + values) of a
  // patch.
  template <class Body>
  VITFAST_INLINE void for_each_run(int64_t patch, int64_t first, int64_t values, Body&& body) const {
    patch += skipped;
    const int64_t image = patch / per_image, top = patch % per_image / across * height,
                  left = patch % across * width;
    int64_t channel = first / (height * width), row = first / width % height, column = first % width;
    for (int64_t done = 0; done < values; column = 0) {
      const int64_t length = std::min(width - column, values - done);
      body(images.row(image, channel, top + row).from(left + column), done, length);
      done += length;
      if (++row == height) row = 0, ++channel;
    }
  }

  void read(int64_t patch, int64_t first, int64_t values, float* to) const override {
    for_each_run(patch, first, values,
                 [&](Span run, int64_t at, int64_t length) { VITFAST_ISA::read(run, length, to + at); });
  }

  const View& images;
  const int64_t skipped, height, width, across, per_image, count;
};

// The tokens (B,N,D) of all images, as one matrix.
struct Tokens final : Gather {
  explicit Tokens(const View& tokens) : tokens(tokens) {}

  void read(int64_t row, int64_t first, int64_t count, float* to) const override {
    VITFAST_ISA::read(tokens.row(row / tokens.size[1], row % tokens.size[1]).from(first), count, to);
  }

  const View& tokens;
};

View rows_of(const View& tokens, int64_t image, int64_t first, int64_t count) {
  if (!tokens) return {};
  return {tokens.row(image, first).data,
          tokens.dtype,
          2,
          {count, tokens.size[2]},
          {tokens.stride[1], tokens.stride[2]}};
}

void embed_class_token(View cls_token, View pos_embed, View out) {
  const int64_t features = out.size[2];
  const Scratch rows(2, features);
  read(cls_token.row(), features, rows[0]);
  if (pos_embed) {
    read(pos_embed.row(), features, rows[1]);
    for (int64_t i = 0; i < features; ++i) rows[0][i] += rows[1][i];
  }
  for (int64_t image = 0; image < out.size[0]; ++image) write(rows[0], features, out.row(image));
}

void differentiate_images(const PatchEmbed& problem, View grad_patches, View grad_images, int threads) {
  const Patches patches(problem, grad_images);
  const bool in_bf16 = problem.images.dtype == Dtype::bfloat16;
  const PackedCopy packed(Source(problem.weight).transposed(), in_bf16, threads);
  const int64_t pixels = problem.weight.size[1], runs = ceil_div(patches.per_image, kScatteredPatches);
  parallel_workers(threads, grad_images.size[0] * runs, [&] {
    return [&, grads = Scratch(kScatteredPatches, pixels)](int64_t task) {
      const int64_t image = task / runs;
      const Range run = Share{task % runs, runs}.of(patches.per_image);
      multiply_share({.x = rows_of(grad_patches, image, run.begin, run.size()),
                      .weight = packed.weight,
                      .out = view_of(grads, run.size(), pixels)},
                     {0, 1});
      for (int64_t i = 0; i < run.size(); ++i) {
        patches.for_each_run(image * patches.per_image + run.begin + i, 0, pixels,
                             [&](Span to, int64_t at, int64_t length) { write(grads[i] + at, length, to); });
      }
    };
  });
}

}  // namespace
}  // namespace vitfast::VITFAST_ISA

namespace vitfast {

using namespace VITFAST_ISA;

template <>
void patch_embed_forward<kIsa>(const PatchEmbed& problem, View bias, View cls_token, View pos_embed, View out,
                               int threads) {
  const int64_t images = out.size[0];
  if (images == 0) return;
  if (cls_token) embed_class_token(cls_token, pos_embed, out);
  const bool in_bf16 = problem.images.dtype == Dtype::bfloat16;
  // One image reads the weight once, so it is packed only for more.
  std::optional<PackedCopy> packed;
  if (images > 1) packed.emplace(problem.weight, in_bf16, threads);
  const int64_t count = Patches(problem, problem.images).per_image, first = out.size[1] - count;
  const int64_t shares = images >= 4 * threads ? 1 : threads / std::gcd<int64_t>(images, threads);
  parallel_for(threads, images * shares, [&](int64_t task) {
    const int64_t image = task / shares;
    const Patches patches(problem, problem.images, image * count);
    multiply_share({.x = {patches, count, problem.weight.size[1]},
                    .weight = packed ? packed->weight : Weight{problem.weight},
                    .bias = bias,
                    .residual = rows_of(pos_embed, 0, first, count),
                    .out = rows_of(out, image, first, count),
                    .in_bf16 = in_bf16},
                   {task % shares, shares});
  });
}

template <>
void patch_embed_backward<kIsa>(const PatchEmbed& problem, View grad_patches, View grad_images,
                                View grad_weight, int threads) {
  if (grad_images) differentiate_images(problem, grad_patches, grad_images, threads);
  if (!grad_weight) return;
  const Patches patches(problem, problem.images);
  const Tokens grads(grad_patches);
  const Linear product{.x = Source(grads, patches.count, grad_weight.size[0]).transposed(),
                       .weight = {Source(patches, patches.count, grad_weight.size[1]).transposed()},
                       .out = grad_weight,
                       .in_bf16 = problem.images.dtype == Dtype::bfloat16};
  linear<kIsa>({&product, 1}, threads);
}

}  // namespace vitfast
