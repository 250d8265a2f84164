// Bias + dropout + residual + LayerNorm. A task is a run of rows. Each row is summed once into float32
// scratch, zero-padded to whole vectors, and every later pass over it stays in L1.
#include "cpu/kernels/add_layer_norm.h"

#include "cpu/engine/parallel.h"
#include "cpu/kernels/dropout.h"
#include "cpu/kernels/layer_norm.h"

namespace vitfast::VITFAST_ISA {
namespace {

// Of a forward task. Each starts on cold rows, so there are only enough to even the threads out.
constexpr int64_t kFewestValues = 1 << 14, kTasksPerThread = 4;

// One value per column; `absent` stands in for a parameter that is None.
Scratch columns_of(const View& parameter, int64_t width, float absent) {
  Scratch values(1, width);
  fill(values, 1, width);
  if (parameter) {
    read(parameter.row(), width, values[0]);
  } else {
    std::fill_n(values[0], width, absent);
  }
  return values;
}

class RowDropout {
 public:
  RowDropout(const Dropout& dropout, int64_t width)
      : mask_(dropout), width_(mask_.active ? width : 0), keys_(1, width_) {
    for (int64_t i = 0; i < width_; i += kLanes) {
      store(keys_[0] + i, mask_.column_key((Words)lane_indices() + static_cast<uint32_t>(i)));
    }
  }

  void apply(int64_t row, float* values) const {
    const uint32_t row_key = mask_.row_key<uint32_t>(row);
    for (int64_t i = 0; i < width_; i += kLanes) {
      store(values + i, mask_.drop(load(values + i) * mask_.keep_scale, load<Words>(keys_[0] + i) ^ row_key));
    }
  }

 private:
  const DropoutMask mask_;
  const int64_t width_;
  Scratch keys_;
};

VITFAST_INLINE void add(const float* a, const float* b, int64_t width, float* to) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < width; i += kLanes) store(to + i, load(a + i) + load(b + i));
}

VITFAST_INLINE void add(const float* a, const float* b, const float* c, int64_t width, float* to) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < width; i += kLanes) store(to + i, load(a + i) + load(b + i) + load(c + i));
}

// A float32 row of whole vectors is used where it lies.
VITFAST_INLINE float* in_place(Span row, int64_t width) {
  const bool fits = row.dtype == Dtype::float32 && row.stride == 1 && width % kLanes == 0;
  return fits ? reinterpret_cast<float*>(row.data) : nullptr;
}

VITFAST_INLINE const float* floats_of(Span row, int64_t width, float* scratch) {
  if (const float* values = in_place(row, width)) return values;
  read_padded(row, width, scratch);
  return scratch;
}

}  // namespace
}  // namespace vitfast::VITFAST_ISA

namespace vitfast {

using namespace VITFAST_ISA;

template <>
void add_layer_norm_forward<kIsa>(const AddLayerNorm& problem, View x, View x_bias, View residual, View bias,
                                  View out, float eps, int threads) {
  const int64_t rows = x.size[0], width = x.size[1];
  const int64_t run = std::max(ceil_div(kFewestValues, width), ceil_div(rows, kTasksPerThread * threads));
  const Scratch offsets = columns_of(x_bias, width, 0), gains = columns_of(problem.weight, width, 1),
                shifts = columns_of(bias, width, 0);
  const RowDropout dropout(problem.dropout, width);
  const bool round_sum =
      x.dtype != Dtype::float32 && (residual ? residual.dtype == x.dtype : x_bias || problem.dropout.seed);

  parallel_workers(threads, ceil_div(rows, run), [&] {
    return [&, width, scratch = Scratch(2, width)](int64_t task) {
      float *values = scratch[0], *spare = scratch[1];
      const float *gain = gains[0], *shift = shifts[0];
      for (int64_t row = task * run; row < std::min(rows, (task + 1) * run); ++row) {
        const float* own = floats_of(x.row(row), width, values);
        if (residual && !problem.dropout.seed) {
          add(own, offsets[0], floats_of(residual.row(row), width, spare), width, values);
        } else {
          add(own, offsets[0], width, values);
          dropout.apply(row, values);
          if (residual) add(values, floats_of(residual.row(row), width, spare), width, values);
        }
        if (problem.sum) write(values, width, problem.sum.row(row));
        if (round_sum) {  // backward sees only the stored sum, so that is what gets normalised
          const Span rounded{reinterpret_cast<char*>(spare), x.dtype, 1};
          write(values, width, rounded);
          read(rounded, width, values);
        }

        const auto next = [&](const View& of) { return reinterpret_cast<float*>(of.row(row + 1).data); };
        float* direct = in_place(out.row(row), width);
        const auto [mean, inverse_std] =
            normalize_row(values, width, gain, shift, eps, problem.rms, direct ? direct : values, next(x),
                          next(residual ? residual : x), next(out));
        if (!direct) write(values, width, out.row(row));
        problem.stats.as<float>()[2 * row] = mean;
        problem.stats.as<float>()[2 * row + 1] = inverse_std;
      }
    };
  });
}

template <>
void add_layer_norm_backward<kIsa>(const AddLayerNorm& problem, const AddLayerNormGrads& grads, int threads) {
  const int64_t rows = problem.sum.size[0], width = problem.sum.size[1], chunks = grads.partials.size[0];
  const Scratch gains = columns_of(problem.weight, width, 1);
  const RowDropout dropout(problem.dropout, width);

  parallel_workers(threads, chunks, [&] {
    return [&, width, scratch = Scratch(2, width), partials = Scratch(3, width)](int64_t chunk) {
      float *normed = scratch[0], *grad = scratch[1], *grad_weight = partials[0];
      const float* gain = gains[0];
      fill(partials, 3, width);
      for (int64_t row = rows * chunk / chunks; row < rows * (chunk + 1) / chunks; ++row) {
        const float mean = problem.stats.as<float>()[2 * row],
                    inverse_std = problem.stats.as<float>()[2 * row + 1];
        read_padded(problem.sum.row(row), width, normed);
        read_padded(grads.out.row(row), width, grad);
        add(grad, partials[1], width, partials[1]);

        Floats total{}, projection{};
        for (int64_t i = 0; i < width; i += kLanes) {
          const Floats unit = (load(normed + i) - mean) * inverse_std,
                       scaled = load(grad + i) * load(gain + i);
          store(grad_weight + i, fma(load(grad + i), unit, load(grad_weight + i)));
          store(normed + i, unit);
          store(grad + i, scaled);
          total += scaled;
          projection = fma(scaled, unit, projection);
        }
        const float along_ones = problem.rms ? 0 : sum_lanes(total) / width,
                    along_normed = sum_lanes(projection) / width;
        for (int64_t i = 0; i < width; i += kLanes) {
          store(grad + i, (load(grad + i) - along_ones - load(normed + i) * along_normed) * inverse_std);
        }

        if (grads.sum) add(grad, floats_of(grads.sum.row(row), width, normed), width, grad);
        if (grads.residual) write(grad, width, grads.residual.row(row));
        dropout.apply(row, grad);
        add(grad, partials[2], width, partials[2]);
        write(grad, width, grads.x.row(row));
      }
      for (int i = 0; i < 3; ++i) write(partials[i], width, grads.partials.row(chunk, i));
    };
  });
}

}  // namespace vitfast
