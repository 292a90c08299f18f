// A load and a store for each format. `_state/formats.py` and `_state/packed_moments.py` describe them.
// `at` holds the addresses of the stored tensors, and `hash` is the elements' source of noise.
#pragma once
#include "memory.h"
#include "noise.h"

enum { PLAIN, STOCHASTIC, STOCHASTIC_FP16, RESIDUAL, COPY, PACKED };

#define SIGN_BIT 0x80000000

INLINE floats load_residual(const int64_t *at, Span span) {
    words upper = load_upper(at[0], span);
    ints residual = (ints)load_upper(at[1], span) >> 16, magnitude = (ints)(upper & 0x7FFFFFFF);
    ints finite_and_nonzero = (magnitude > 0) & (magnitude < 0x7F800000);
    return (floats)(upper + (words)(residual & finite_and_nonzero));
}

INLINE floats load_copy(const int64_t *at, Span span) {
    floats visible = FROM_FP16(READ(shorts, at[0], span)), exact = READ(floats, at[1], span);
    return WHERE(FROM_FP16(TO_FP16(exact)) == visible, exact, visible);
}

INLINE reals load_weight(const int64_t *at, Span span) {
    if (WEIGHT_FORMAT == RESIDUAL) return CONVERT(load_residual(at, span), reals);
    if (WEIGHT_FORMAT == COPY) return CONVERT(load_copy(at, span), reals);
    return load(at[0], span, PARAM);
}

#define LEAST_NORMAL_FP16 0x1p-14f
#define GREATEST_FP16 65504.0f

// `noise` has 13 bits.
INLINE void store_stochastic_fp16(int64_t address, Span span, floats weight, words noise) {
    floats magnitude = (floats)((words)weight & ~SIGN_BIT);
    // Only a subnormal is lifted. The twins also double the other values, which changes no bit that is kept.
    floats lift = WHERE(magnitude < LEAST_NORMAL_FP16, SPLAT(floats, LEAST_NORMAL_FP16), SPLAT(floats, 0));
    floats rounded = (floats)(((words)(magnitude + lift) + noise) & -(1 << 13)) - lift;
    floats with_sign = (floats)((words)rounded | ((words)weight & SIGN_BIT));
    WRITE(address, span, TO_FP16(WHERE(magnitude <= GREATEST_FP16, with_sign, weight)));  // Keeps NaN.
}

INLINE void store_weight(const int64_t *at, Span span, reals weight, words hash) {
    floats narrow = CONVERT(weight, floats);
    if (WEIGHT_FORMAT == PLAIN || WEIGHT_FORMAT == COPY) store(at[0], span, weight, PARAM);
    if (WEIGHT_FORMAT == COPY) store(at[1], span, weight, FLOAT32);
    if (WEIGHT_FORMAT == STOCHASTIC) store_bf16(at[0], span, narrow, draw(hash, 0, 16));
    if (WEIGHT_FORMAT == STOCHASTIC_FP16) store_stochastic_fp16(at[0], span, narrow, draw(hash, 0, 13));
    if (WEIGHT_FORMAT == RESIDUAL) {
        store_bf16(at[0], span, narrow, SPLAT(words, 0x8000));
        store_upper(at[1], span, (words)narrow << 16);
    }
}

#define LEAST_SQUARE_BITS (31 << 23)
#define GREATEST_SQUARE_BITS (LEAST_SQUARE_BITS + (511 << 21))

// The root of a square that the word can hold. The CPU's divider limits this format's speed, so where one
// instruction can look up eight values, a table gives the same bits as `sqrt`.
INLINE floats stored_root(words square) {
#if VECTOR_BYTES >= 32 && PARAM != FLOAT64 && !defined(__clang__)
    // A root's bits are half its square's, plus an amount that depends only on the square's two bits of
    // fraction and the last bit of its exponent.
    const floats squares = {2, 2.5, 3, 3.5, 4, 5, 6, 7};
    const floats roots = {sqrtf(2), sqrtf(2.5), sqrtf(3), sqrtf(3.5), 2, sqrtf(5), sqrtf(6), sqrtf(7)};
    words amounts = (words)roots - ((words)squares >> 1);
    return (floats)((square >> 1) + __builtin_shuffle(amounts, square >> 21 & 7));
#else
    return EACH_LANE(floats, sqrt(((floats)square)[lane]));
#endif
}

INLINE void load_packed(int64_t address, Span span, reals *moments) {
    words word = load_upper(address, span);
    floats square = (floats)((word << 5 & 511 << 21) + LEAST_SQUARE_BITS);
    floats code = CONVERT((ints)(word & 63 << 25), floats);  // 2**25 c, which saves a shift.
    floats size = stored_root((words)square) * (code / (0x1p32f - 2 * code));
    moments[0] = CONVERT((floats)((words)size | (word & SIGN_BIT)), reals);
    moments[1] = CONVERT(square, reals);
}

INLINE void store_packed(int64_t address, Span span, const reals *moments, words hash) {
    words mean = (words)CONVERT(moments[0], floats), square = (words)CONVERT(moments[1], floats);
    // As unsigned integers, squares keep their order, and NaN comes after the greatest.
    square = EACH_LANE(words, square[lane] < GREATEST_SQUARE_BITS ? square[lane] : GREATEST_SQUARE_BITS);
    square = EACH_LANE(words, square[lane] > LEAST_SQUARE_BITS ? square[lane] : LEAST_SQUARE_BITS);
    square = (square + draw(hash, 2, 21)) & -(1 << 21);

    // Code c stands for the level 1 / (64 - c), where the level is (abs(m) / sqrt(v) + 0.5) / 32. Choose at
    // random between the two nearest codes, so that their mean level is right. The twins find the same chance
    // from the level itself. Here it comes from the level's inverse, which saves a division.
    floats root = stored_root(square);
    floats inverse = 32 * root / ((floats)(mean & ~SIGN_BIT) + 0.5f * root);
    inverse = EACH_LANE(floats, inverse[lane] > 1 ? inverse[lane] : 1);  // NaN becomes 1.
    ints lower = CONVERT(inverse, ints);
    floats whole = CONVERT(lower, floats), noise = CONVERT((ints)draw(hash, 1, 23), floats) * 0x1p-23f;
    ints takes_lower = (whole + 1 - inverse) * whole > noise * inverse;  // -1 where true.
    ints code = 63 - lower - takes_lower;
    store_upper(address, span, (mean & SIGN_BIT) | (words)code << 25 | (square - LEAST_SQUARE_BITS) >> 5);
}

INLINE void load_states(const int64_t *at, Span span, reals *states) {
    if (STATE_FORMAT == PACKED) load_packed(at[0], span, states);
    else for (int index = 0; index < STATES; index++) states[index] = load(at[index], span, STATE);
}

INLINE void store_states(const int64_t *at, Span span, const reals *states, words hash) {
    if (STATE_FORMAT == PACKED) store_packed(at[0], span, states, hash);
    else for (int index = 0; index < STATES; index++) {
        if (STATE_FORMAT == PLAIN) store(at[index], span, states[index], STATE);
        else store_bf16(at[index], span, CONVERT(states[index], floats), draw(hash, 1 + index, 16));
    }
}
