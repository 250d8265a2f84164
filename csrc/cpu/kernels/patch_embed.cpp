// Patch embedding. A patch is a row of C * Ph * Pw pixels in (channel, row, column) order, gathered from the
// image a cache-sized block at a time, so the full matrix of patches never exists.
// Forward: the weight is transposed once into strips kTileColumns wide; a task takes a block of patches
// through every strip and adds bias and position on the way out.
// Backward: a task owns one block of a gradient and sums over the other dimension, so there are no atomics.
#include "cpu/kernels/patch_embed.h"
#include "cpu/engine/parallel.h"
#include "cpu/product/product.h"

namespace vitfast::VITFAST_ISA {
namespace {

constexpr int64_t kPatchBlock = 96;  // a block of 16 x 16 RGB patches stays in L2
constexpr int64_t kStepBlock = 128;  // this many rows of a strip stay in L1
constexpr int64_t kGradBlock = 192;

// An image batch, or its gradient, seen as a matrix with one patch a row.
struct Patches {
  Patches(const PatchEmbed& problem, const View& images)
      : images(images),
        height(problem.patch_height),
        width(problem.patch_width),
        across(images.size[3] / width),
        per_image(images.size[2] / height * across),
        count(images.size[0] * per_image) {}

  // Calls `body(span, offset, length)` for each run of pixels among values [first, first + values) of a
  // patch.
  template <class Body>
  VITFAST_INLINE void for_each_run(int64_t patch, int64_t first, int64_t values, Body&& body) const {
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

  void gather(int64_t patch, int64_t first, int64_t values, float* to) const {
    store(to + round_up(values, kLanes) - kLanes, Floats{});
    for_each_run(patch, first, values,
                 [&](Span run, int64_t at, int64_t length) { read(run, length, to + at); });
  }

  void scatter(const float* from, int64_t patch, int64_t first, int64_t values) const {
    for_each_run(patch, first, values,
                 [&](Span run, int64_t at, int64_t length) { write(from + at, length, run); });
  }

  const View images;
  const int64_t height, width, across, per_image, count;
};

VITFAST_INLINE void add(Span from, int64_t count, float* spare, float* to) {
  read_padded(from, count, spare);
  for (int64_t i = 0; i < count; i += kLanes) store(to + i, load(to + i) + load(spare + i));
}

// The weight, transposed: strip s holds output features [s, s + 1) * kTileColumns, a word of pixels a row.
template <class Format>
class WeightStrips {
 public:
  WeightStrips(const View& weight, int threads)
      : count(ceil_div(weight.size[0], kTileColumns)),
        steps_(round_up(word_count<Format>(weight.size[1]), kLanes)),
        storage_(1, count * steps_ * kTileColumns) {
    const int64_t features = weight.size[0], depth = weight.size[1];
    parallel_workers(threads, count, [&] {
      return [&, rows = Scratch(kTileColumns, depth),
              words = word_scratch<Format>(kTileColumns, depth)](int64_t strip) {
        const int64_t first = strip * kTileColumns, used = std::min<int64_t>(kTileColumns, features - first);
        for (int64_t i = 0; i < used; ++i) read_padded(weight.row(first + i), depth, rows[i]);
        fill(rows.from(used), kTileColumns - used, depth);
        transpose(Format::pair_columns(rows, kTileColumns, depth, words), kTileColumns, steps_,
                  (*this)[strip]);
      };
    });
  }

  Matrix operator[](int64_t strip) const {
    return {storage_.data + strip * steps_ * kTileColumns, kTileColumns};
  }

  const int64_t count;

 private:
  const int64_t steps_;
  Scratch storage_;
};

template <class Format>
void embed_patches(const PatchEmbed& problem, View bias, View pos_embed, View out, int threads) {
  const Patches patches(problem, problem.images);
  const WeightStrips<Format> strips(problem.weight, threads);
  const int64_t features = problem.weight.size[0], depth = problem.weight.size[1];
  const int64_t first_token = out.size[1] - patches.per_image;
  const int64_t block =
      round_up(ceil_div(patches.count, round_up(ceil_div(patches.count, kPatchBlock), threads)), 4);

  parallel_workers(threads, ceil_div(patches.count, block), [&] {
    return [&, pixels = Scratch(block, depth), word_storage = word_scratch<Format>(block, depth),
            sums = Scratch(block, kTileColumns), spare = Scratch(2, kTileColumns)](int64_t task) {
      const int64_t first = task * block, count = std::min(block, patches.count - first);
      for (int64_t i = 0; i < count; ++i) patches.gather(first + i, 0, depth, pixels[i]);
      const Matrix words = Format::pair_columns(pixels, count, depth, word_storage);

      for (int64_t strip = 0; strip < strips.count; ++strip) {
        const int64_t feature = strip * kTileColumns,
                      used = std::min<int64_t>(kTileColumns, features - feature);
        for (int64_t step = 0; step < word_count<Format>(depth); step += kStepBlock) {
          const int64_t values = std::min(kStepBlock * Format::kPerWord, depth - step * Format::kPerWord);
          multiply<Format>(words.from(0, step), strips[strip].from(step), sums, count, used, values,
                           step ? Into::accumulate : Into::overwrite);
        }
        int64_t image = first / patches.per_image, token = first_token + first % patches.per_image;
        for (int64_t i = 0; i < count; ++i) {
          if (bias) add(bias.row().from(feature), used, spare[0], sums[i]);
          if (pos_embed) add(pos_embed.row(0, token).from(feature), used, spare[0], sums[i]);
          write(sums[i], used, out.row(image, token).from(feature));
          if (++token == out.size[1]) token = first_token, ++image;
        }
      }
    };
  });
}

void embed_class_token(View cls_token, View pos_embed, View out) {
  const int64_t features = out.size[2];
  const Scratch rows(2, features);
  read_padded(cls_token.row(), features, rows[0]);
  if (pos_embed) add(pos_embed.row(), features, rows[1], rows[0]);
  for (int64_t image = 0; image < out.size[0]; ++image) write(rows[0], features, out.row(image));
}

// One gradient, rows x columns, as a sum over `depth`. The callbacks move part of a row: (row, first, count,
// floats). A's rows run along the depth, or across it if kDepthFirst.
template <class Format, bool kDepthFirst, class ReadA, class ReadB, class WriteC>
void blocked_gradient(int64_t rows, int64_t columns, int64_t depth, int threads, ReadA read_a, ReadB read_b,
                      WriteC write_c) {
  const int64_t across = ceil_div(columns, kGradBlock);
  parallel_workers(threads, ceil_div(rows, kGradBlock) * across, [&] {
    return [&, a = Scratch(kGradBlock, kGradBlock), b = Scratch(kStepBlock, kGradBlock),
            c = Scratch(kGradBlock, kGradBlock), a_words = word_scratch<Format>(kGradBlock, kGradBlock),
            b_words = word_scratch<Format>(kStepBlock, kGradBlock)](int64_t task) {
      const int64_t row = task / across * kGradBlock, height = std::min(kGradBlock, rows - row);
      const int64_t column = task % across * kGradBlock, width = std::min(kGradBlock, columns - column);
      fill(c, height, width);
      for (int64_t step = 0; step < depth; step += kStepBlock) {
        const int64_t steps = std::min(kStepBlock, depth - step);
        for (int64_t i = 0; i < steps; ++i) read_b(step + i, column, width, b[i]);
        if constexpr (kDepthFirst) {
          for (int64_t i = 0; i < steps; ++i) read_a(step + i, row, height, a[i]);
        } else {
          for (int64_t i = 0; i < height; ++i) read_a(row + i, step, steps, a[i]);
        }
        const Broadcast left = kDepthFirst
                                   ? Broadcast::transposed(Format::pair_rows(a, steps, height, a_words))
                                   : Format::pair_columns(a, height, steps, a_words);
        multiply<Format>(left, Format::pair_rows(b, steps, width, b_words), c, height, width, steps,
                         Into::accumulate);
      }
      for (int64_t i = 0; i < height; ++i) write_c(row + i, column, width, c[i]);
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
  if (out.size[0] == 0) return;
  if (cls_token) embed_class_token(cls_token, pos_embed, out);
  with_format(problem.images.dtype,
              [&]<class Format> { embed_patches<Format>(problem, bias, pos_embed, out, threads); });
}

template <>
void patch_embed_backward<kIsa>(const PatchEmbed& problem, View grad_patches, View grad_images,
                                View grad_weight, int threads) {
  const Patches patches(problem, problem.images);
  const int64_t features = problem.weight.size[0], pixels = problem.weight.size[1];
  const auto read_grad = [&](int64_t patch, int64_t first, int64_t count, float* to) {
    read_padded(grad_patches.row(patch / patches.per_image, patch % patches.per_image).from(first), count,
                to);
  };
  with_format(problem.images.dtype, [&]<class Format> {
    if (grad_weight) {
      blocked_gradient<Format, true>(
          features, pixels, patches.count, threads, read_grad,
          [&](int64_t patch, int64_t first, int64_t count, float* to) {
            patches.gather(patch, first, count, to);
          },
          [&](int64_t feature, int64_t first, int64_t count, const float* from) {
            write(from, count, grad_weight.row(feature).from(first));
          });
    }
    if (grad_images) {
      const Patches grads(problem, grad_images);
      blocked_gradient<Format, false>(
          patches.count, pixels, features, threads, read_grad,
          [&](int64_t feature, int64_t first, int64_t count, float* to) {
            read_padded(problem.weight.row(feature).from(first), count, to);
          },
          [&](int64_t patch, int64_t first, int64_t count, const float* from) {
            grads.scatter(from, patch, first, count);
          });
    }
  });
}

}  // namespace vitfast
