// The update: load a vector of each tensor, apply the rule, and store the results.
#pragma once
#include "formats.h"
#include "prepare.h"
#include "tables.h"

enum { KEEP_GRADS, ZERO_GRADS, UNSCALE_GRADS };

// Clamps finite values to what the state's format can take. Infinity becomes NaN, and so still shows.
INLINE reals within_state_range(reals grad) {
    reals clamped = EACH_LANE(reals, grad[lane] < GREATEST_GRAD ? grad[lane] : GREATEST_GRAD);
    clamped = EACH_LANE(reals, clamped[lane] > -GREATEST_GRAD ? clamped[lane] : -GREATEST_GRAD);
    return clamped + (grad - grad);
}

// `row` is the tensor's row of addresses, and `grads` is the address of its gradient.
INLINE void update_vector(const int64_t *row, int64_t grads, const Coefficients *own, int grad_write,
                          Span span) {
    reals raw_grad = load(grads, span, GRAD), weight = load_weight(row + WEIGHT_ADDRESSES, span);
    reals states[ROW_WIDTH - STATE_ADDRESSES];
    load_states(row + STATE_ADDRESSES, span, states);
    // The compiler drops this where no format rounds stochastically.
    words hash = hash_elements(row[FIRST_ELEMENT] + span.start, own->noise_step, CONVERT(raw_grad, floats));

    reals grad = raw_grad * own->grad_factor, limit = SPLAT(reals, own->grad_limit);
    if (own->clamps) grad = WHERE(grad > limit, limit, WHERE(grad < -limit, -limit, grad));  // Keeps NaN.
    // Fused as in torch, since Adam magnifies what is left when the two terms cancel.
    if (own->has_l2) grad = multiply_add(own->l2, weight, grad);
    if (GREATEST_GRAD) grad = within_state_range(grad);
    reals change = apply(grad, states, own->rule);

    store_states(row + STATE_ADDRESSES, span, states, hash);
    if (UPDATE == NONE) {
        weight = weight * own->keep + change;
        store_weight(row + WEIGHT_ADDRESSES, span, weight, hash);
    } else {
        store(row[UPDATE_ADDRESS], span, own->shrink ? change - own->shrink * weight : change, UPDATE);
    }
    if (row[AVERAGE_ADDRESS]) {
        reals average = READ(reals, row[AVERAGE_ADDRESS], span);
        WRITE(row[AVERAGE_ADDRESS], span, lerp(average, weight, own->average_gain));
    }
    if (grad_write) store(grads, span, grad_write == ZERO_GRADS ? (reals){0} : raw_grad * own->unscale, GRAD);
}

static void zero_block(int64_t address, Block block, int dtype) {
    int size = dtype == FLOAT64 ? 8 : dtype == FLOAT32 ? 4 : 2;
    memset((char *)address + block.start * size, 0, (block.end - block.start) * size);
}

static void update_block(const Pass *pass, Block block) {
    // Local copies, which the compiler knows that no store can change.
    int64_t row[ROW_WIDTH], grads = pass->inputs[block.tensor], grad_write = pass->grad_write;
    memcpy(row, pass->rows + block.tensor * ROW_WIDTH, sizeof row);
    Coefficients own = ((Coefficients *)pass->own_table)[block.tensor];
    if (!own.is_live) {  // The step is skipped.
        if (grad_write == ZERO_GRADS) zero_block(grads, block, GRAD);
        if (UPDATE != NONE) zero_block(row[UPDATE_ADDRESS], block, UPDATE);
        return;
    }
    int64_t start = block.start;
    for (; start + LANES <= block.end; start += LANES)
        update_vector(row, grads, &own, grad_write, (Span){start, LANES});
    if (start < block.end) update_vector(row, grads, &own, grad_write, (Span){start, block.end - start});
}

void update_kernel(int64_t grad_write, int64_t blocks, int64_t threads, const int64_t *rows,
                   const int32_t *owners, const int64_t *inputs, Coefficients *coefficients,
                   int64_t first_block) {
    Pass pass = {.run_block = update_block, .rows = rows, .inputs = inputs, .owners = owners,
                 .own_table = coefficients, .grad_write = grad_write,
                 .first_block = first_block, .blocks = blocks};
    run_pass(&pass, threads);
}
