// Before the update: advance the step counts, and turn hyperparameters into coefficients, in fp64.
#pragma once
#include <float.h>
#include <stdbool.h>
#include "memory.h"
#include RULE

// The order of a group's hyperparameters in the `inputs` table.
enum { LR, WEIGHT_DECAY, DECOUPLED, MAXIMIZE, EMA_DECAY };

// One tensor's row of the `coefficients` table.
typedef struct {
    real unscale, grad_factor, grad_limit, l2, keep, shrink, average_gain;
    RuleCoefficients rule;
    uint32_t noise_step;
    bool is_live, clamps, has_l2;  // Cheaper to test for each vector than a float is.
} Coefficients;
_Static_assert(sizeof(Coefficients) <= COEFFICIENT_WIDTH * sizeof(real), "the table is too narrow");

// `store_bf16` relies on a NaN coefficient being the usual NaN.
static double usual(double value) { return isnan(value) ? NAN : value; }

static double read_hyper(const int64_t *group, int column) {
    int64_t tagged = group[HYPER_WIDTH + column];
    if (!tagged) return from_bits(group[column]);
    return tagged & FP64_TAG ? *(double *)(tagged - FP64_TAG) : *(float *)tagged;
}

static double advance_count(int64_t address, int64_t by) {
    if (COUNT == FLOAT32) return *(float *)address += by;
    if (COUNT == FLOAT64) return *(double *)address += by;
    if (COUNT == INT32) return (int32_t)(*(uint32_t *)address += by);
    return COUNT == INT64 ? *(int64_t *)address += by : 0;
}

// `advance` is 0 or 1. `unscale`, `clip` and `skip` may be null.
// The arguments after them are the bits of fp64 values.
void prepare_kernel(int64_t programs, int64_t threads, const int64_t *rows, const int64_t *inputs,
                    Coefficients *coefficients, int64_t tensors, int64_t advance, const double *unscale,
                    const double *clip, const int8_t *skip, int64_t limit, int64_t lr0, int64_t lr1,
                    int64_t lr2, int64_t lr3) {
    (void)programs, (void)threads;
    const int64_t inline_rates[INLINE_RATES] = {lr0, lr1, lr2, lr3};
    bool is_live = !(skip && *skip);
    double inverse_scale = unscale ? usual(*unscale) : 1, tiny = PARAM == FLOAT64 ? DBL_MIN : FLT_MIN;
    for (int64_t tensor = 0; tensor < tensors; tensor++) {
        const int64_t *row = rows + tensor * ROW_WIDTH;
        double hypers[HYPER_WIDTH], count = is_live ? advance_count(row[COUNT_ADDRESS], advance) : 1;
        for (int column = 0; column < HYPER_WIDTH; column++)
            hypers[column] = usual(read_hyper(inputs + tensors + row[GROUP] * 2 * HYPER_WIDTH, column));
        // Either the table's rate or the inline one is zero.
        double lr = hypers[LR] + (row[GROUP] < INLINE_RATES ? usual(from_bits(inline_rates[row[GROUP]])) : 0);
        double shrink = hypers[DECOUPLED] ? lr * hypers[WEIGHT_DECAY] : 0;
        coefficients[tensor] = (Coefficients){
            .unscale = inverse_scale,
            .grad_factor = (1 - 2 * hypers[MAXIMIZE]) * inverse_scale * (clip ? usual(*clip) : 1),
            .grad_limit = from_bits(limit),
            .l2 = hypers[WEIGHT_DECAY],
            .keep = 1 - shrink,
            .shrink = shrink,
            .average_gain = 1 - hypers[EMA_DECAY],
            .rule = derive(lr, hypers + FIRST_RULE_HYPER, count, tiny),
            .noise_step = fabs(count) < 0x1p63 ? (uint32_t)(int64_t)count : 0,
            .is_live = is_live,
            .clamps = from_bits(limit) < INFINITY,
            .has_l2 = !hypers[DECOUPLED] && hypers[WEIGHT_DECAY] != 0,
        };
    }
}
