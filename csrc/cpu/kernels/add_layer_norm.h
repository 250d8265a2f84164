// Entry points of add + LayerNorm. Floating tensors are float32, bf16 or float16, with any strides.
#pragma once

#include "cpu/kernels/dropout_rate.h"
#include "isa.h"
#include "view.h"

namespace vitfast {

struct AddLayerNorm {
  View sum;     // (rows,D): the norm's input
  View weight;  // (D)
  View stats;   // contiguous (rows,2): mean and 1 / standard deviation
  Dropout dropout;
  bool rms;  // the mean is taken to be zero
};

struct AddLayerNormGrads {
  View out, sum, x, residual;
  View partials;  // contiguous float32 (chunks,3,D): per chunk of rows, the gradients of weight, bias and
                  // x_bias
};

template <Isa>
void add_layer_norm_forward(const AddLayerNorm& problem, View x, View x_bias, View residual, View bias,
                            View out, float eps, int threads);
template <Isa>
void add_layer_norm_backward(const AddLayerNorm& problem, const AddLayerNormGrads& grads, int threads);

}  // namespace vitfast
