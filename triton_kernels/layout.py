"""The constants that the host, the Triton kernels and the C kernels must agree on. It imports nothing.

The host describes a batch of tensors to the kernels in two tables of int64 cells, `rows` and `inputs`.
"""

# `rows` has one row for each tensor, with these columns. It is uploaded when a weight or its state moves.
NUMEL = 0
FIRST_BLOCK = 1  # How many of the update's blocks the earlier tensors have.
FIRST_NORM_BLOCK = 2  # The same for the norm's blocks.
GROUP = 3  # Which of the groups in `inputs` has the tensor's hyperparameters.
FIRST_ELEMENT = 4  # Where a shard starts in its whole tensor. The noise needs this.
COUNT_ADDRESS = 5  # This column and the later ones hold 0 where there is no such tensor.
UPDATE_ADDRESS = 6
AVERAGE_ADDRESS = 7
WEIGHT_ADDRESSES = 8  # The parameter, then the slots of its format.
STATE_ADDRESSES = 12
ROW_WIDTH = 16

# `inputs` has the address of each tensor's gradient. Then, for each group, it has HYPER_WIDTH fp64 values:
# lr, weight_decay, decoupled, maximize, ema_decay, and four of the rule's own. As many addresses follow. An
# address other than 0 is that of a tensor, which overrides its value. The table is uploaded when it changes.
FIRST_RULE_HYPER = 5
HYPER_WIDTH = 9
FP64_TAG = 1  # Added to the address of an fp64 hyperparameter. Untagged ones are fp32.
# The first groups' learning rates are launch arguments instead, so that a scheduler causes no upload.
INLINE_RATES = 4

# The cells for each tensor in `coefficients`, which the preparing kernel writes for the update kernel.
COEFFICIENT_WIDTH = 14

# Odd multipliers for the noise of stochastic rounding, which `_state/noise.py` describes.
INDEX_STRIDE = 0x2C1B3C6D
STEP_STRIDE = 0x6A09E667
MIXER = 0x21F0AAAD
STREAM_MULTIPLIERS = (
    0x7FEB352D,
    0x297A2D39,
    0x1B873593,
    0x45D9F3B5,
    0x27D4EB2F,
)  # The weight's, and states'.
