// Activations and their derivatives. Each is a long dependent chain, so several vectors take a step together.
#pragma once

#include "cpu/product/linear.h"
#include "cpu/vector/simd.h"

namespace vitfast::VITFAST_ISA {

// With a = |x| and the normal distribution's tail Q, GELU is max(x, 0) - a Q(a). log2 Q is nearly a
// parabola, so a short polynomial and one exponential give Q to 2e-7, with no division.
template <bool kWithSlope, int kCount>
VITFAST_INLINE void gelu(Floats (&x)[kCount], Floats (&slope)[kCount]) {
  constexpr float kTerms[] = {-6.893402064e-4f, 7.823499979e-3f, -5.302765868e-2f,
                              -4.590415210e-1f, -1.151121845f,   -1.0f};
  Floats size[kCount], tail[kCount];
  VITFAST_EACH(i, kCount) size[i] = min(splat(10), abs(x[i])), tail[i] = splat(2.386149564e-5f);
  VITFAST_EACH(term, 6) { VITFAST_EACH(i, kCount) tail[i] = fma(tail[i], size[i], splat(kTerms[term])); }
  exp2_bounded(tail);
  if constexpr (kWithSlope) {
    Floats density[kCount];
    VITFAST_EACH(i, kCount) density[i] = fma(size[i] * size[i], splat(-0.72134752f), splat(-1.32574806f));
    exp2_bounded(density);
    VITFAST_EACH(i, kCount) {
      const Floats below_zero = fma(-size[i], density[i], tail[i]);
      slope[i] = x[i] < 0 ? below_zero : 1 - below_zero;
    }
  }
  VITFAST_EACH(i, kCount) x[i] = fma(-size[i], tail[i], max(Floats{}, x[i]));
}

// x sigmoid(linear x + cubic x^3): SiLU, quick GELU and the tanh form of GELU.
template <bool kWithSlope, int kCount>
VITFAST_INLINE void sigmoid_gated(Floats (&x)[kCount], Floats (&slope)[kCount], float linear, float cubic) {
  Floats size[kCount], decay[kCount];
  VITFAST_EACH(i, kCount) {
    size[i] = min(splat(100), abs(x[i]));  // the gate is 0 or 1 by then, and no infinity meets a zero
    decay[i] = size[i] * fma(-cubic * size[i], size[i], splat(-linear));
  }
  exp_nonpositive(decay);
  VITFAST_EACH(i, kCount) {
    const Floats upper = 1 / (1 + decay[i]), lower = decay[i] * upper, sigmoid = x[i] < 0 ? lower : upper;
    if constexpr (kWithSlope) {
      const Floats steepness = fma(3 * cubic * size[i], size[i], splat(linear));
      slope[i] = fma(upper * lower * (x[i] < 0 ? -size[i] : size[i]), steepness, sigmoid);
    }
    x[i] *= sigmoid;
  }
}

template <bool kWithSlope, int kCount>
VITFAST_INLINE void activate(Activation activation, Floats (&x)[kCount], Floats (&slope)[kCount]) {
  if (activation == Activation::gelu) {
    gelu<kWithSlope>(x, slope);
  } else if (activation == Activation::relu) {
    VITFAST_EACH(i, kCount) slope[i] = x[i] <= 0 ? Floats{} : splat(1), x[i] = max(Floats{}, x[i]);
  } else if (activation != Activation::none) {
    const bool is_tanh = activation == Activation::gelu_tanh;
    const float linear = is_tanh ? 1.59576912f : activation == Activation::quick_gelu ? 1.702f : 1.0f;
    sigmoid_gated<kWithSlope>(x, slope, linear, is_tanh ? 0.0713548163f : 0.0f);
  }
}

}  // namespace vitfast::VITFAST_ISA
