// The CPU's kernels. They mirror `triton_kernels/`, take the same arguments and read the same tables.
// Each kernel is also told how many blocks there are, and how many threads it may use.
//
// `../kernels.py` builds this file once for each kind of batch. Its -D flags give:
//   - the tables' columns, from `triton_kernels/layout.py`;
//   - BLOCK, the elements in a block, and `real`, the type of the arithmetic;
//   - PARAM, GRAD, STATE, UPDATE and COUNT, which are dtypes from `vectors.h`;
//   - WEIGHT_FORMAT and STATE_FORMAT, from `formats.h`, and STATES, the number of the rule's states;
//   - GREATEST_GRAD, the state format's limit on gradients, or 0 if it has none;
//   - RULE, the file with the rule's `derive` and `apply`.

#include "norm.h"
#include "prepare.h"
#include "update.h"
