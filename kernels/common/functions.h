// Elementwise functions for every backend, on Floats. The coefficients are minimax fits.
#pragma once
#include "common/base.h"

// Lowest power first.
template <class... Higher>
INLINE Floats polynomial(Floats x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) return splat(constant);
  else return multiply_add(polynomial(x, higher...), x, constant);
}

INLINE Floats magnitude(Floats x) { return float_from(bits_of(x) & ~LOWEST_INT); }

INLINE Floats sigmoid(Floats x) { return reciprocal(1.0f + exponential(-x)); }

// sqrt(log(1 + e^x)), for x below infinity. A negative x never forms the logarithm itself, which would underflow long
// before its root does.
INLINE Floats sqrt_softplus(Floats x) {
  const Floats root = exponential(-0.5f * magnitude(x)), z = root * root;
  const Floats log1p_over_z = polynomial(z, 1.0f, -0.499996483f, 0.33321324f, -0.248571634f, 0.191536531f,
                                         -0.137537986f, 0.0792044997f, -0.0300657693f, 0.0053648185f);
  const Floats positive = multiply_add(z, log1p_over_z, x);
  return square_root(x < 0.0f ? log1p_over_z : positive) * (x < 0.0f ? root : splat(1.0f));
}

// cap * tanh(x / cap). Near zero the exponential form would cancel.
INLINE Floats soft_cap(Floats x, float cap, float inverse_cap) {
  const Floats z = x * inverse_cap, square = z * z;
  const Floats tanh_over_z = polynomial(square, 1.0f, -0.333332956f, 0.133323446f, -0.0538798012f, 0.0214866567f,
                                        -0.00794610567f, 0.00230136397f, -0.000358451827f);
  const Floats far = multiply_add(2.0f * sigmoid(-2.0f * magnitude(z)), -cap, cap);
  return square < 1.0f ? x * tanh_over_z : x < 0.0f ? -far : far;
}
