/* A convolution with the activation before it and the residuals after it. */
#pragma once

#include "native.h"

/* [batch, steps, channels], by its first value and two strides. `first` is 0 if there is none. */
typedef struct { size first, item, step; } Signal;

/* out = (convolve(activation(x) * mask) + residuals) * gain, with no padding. */
typedef struct {
    Signal out, x, mask, residuals[2];
    size batch, steps, channels, outputs, taps, dilation;
    float slope, gain; /* the slope is that of a leaky ReLU */
    int gated;         /* whether the activation is a gated tanh instead */
} Convolution;

INLINE void *step_of(Signal signal, size item, size step, bool narrow) {
    return AT(signal.first, item * signal.item + step * signal.step);
}

/* The distance from a window's first step to its last. */
INLINE size span_of(const Convolution *convolution) {
    return (convolution->taps - 1) * convolution->dilation;
}

/* winograd.h, compiled for each instruction set. False if there is no memory. */
bool winograd_avx2(const Convolution *convolution, const float *weights, const float *bias);
bool winograd_avx512(const Convolution *convolution, const float *weights, const float *bias);
