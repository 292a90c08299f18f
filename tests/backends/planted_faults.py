"""The faults that `test_planted_faults.py` plants, each with a test that must notice it."""

from typing import NamedTuple


class Fault(NamedTuple):
    file: str
    right: str  # Text that occurs once in the file.
    wrong: str
    test: str


PARITY = "parity/test_parity.py::test_weights_and_state_match"
SIXTEEN_BIT = "parity/test_parity.py::test_16_bit_is_fp32_arithmetic_rounded_once"
LATE_STEP = "parity/test_parity.py::test_the_bias_correction_late_in_a_run"
NEIGHBOURS = "parity/test_layouts.py::test_neighbouring_memory_is_untouched"
SECOND_MOMENT = "features/test_gradient_options.py::test_the_second_moment_is_of_the_clipped_gradient"
SKIPPED_STEP = "features/test_gradient_options.py::test_a_skipped_step_changes_no_bit"
NORM = "features/test_gradient_options.py::test_the_norm_spans_dtypes_and_leaves_gradients_alone"
HUGE_GRADIENTS = "features/test_gradient_options.py::test_huge_finite_gradients_are_clipped_and_not_skipped"
LOSS_SCALING = "features/test_gradient_options.py::test_grad_scaler"
AVERAGE = "features/test_weight_average.py::test_it_follows_the_full_precision_weights"
MASTERS = "memory/test_master_weights.py::test_every_kind_of_fp32_value_survives_import_a_step_and_export"
PACKED_ROUNDING = "memory/test_state_bits.py::test_both_fields_are_rounded_without_bias"
PACKED_RANGE = "memory/test_state_bits.py::test_huge_gradients_do_not_enlarge_steps"
FP16_ROUNDING = "memory/test_stochastic_rounding.py::test_fp16_is_unbiased_at_every_magnitude"
SAME_NOISE = "memory/test_stochastic_rounding.py::test_all_backends_draw_the_same_noise"
FOURTH_RULE = "backends/test_a_fourth_rule.py::test_it_gets_the_formats_for_nothing"
EXACT_ARITHMETIC = "backends/test_compiled_kernels.py::test_the_arithmetic_is_exact"
NAN = "backends/test_c_kernel.py::test_rounding_to_bf16_keeps_every_kind_of_nan"
THREADS = "backends/test_c_kernel.py::test_the_bits_depend_on_neither_threads_nor_alignment"
MUON_FIRST_PASS = (
    "muon/test_muon_rule.py::test_the_momentum_pass_advances_the_momentum_and_writes_the_direction"
)
MUON_NO_MOMENTUM = "muon/test_muon_rule.py::test_without_momentum_the_buffer_is_exactly_the_gradient"
MUON_COUNTS = "muon/test_muon_layouts.py::test_a_cut_changes_no_bit_and_counts_advance_once"

_MUON = "triton_kernels/rules/muon.py"
_ADAM, _FORMATS = "triton_kernels/rules/adam.py", "triton_kernels/formats.py"
TRITON_FAULTS = {
    "capped count": Fault(
        _ADAM, "tl.exp(count * tl.log(beta2))", "tl.exp(tl.minimum(count, 100) * tl.log(beta2))", LATE_STEP
    ),
    "approximate division": Fault(
        _ADAM,
        "tl.div_rn(numerator, tl.sqrt_rn(square) + eps)",
        "numerator / (tl.sqrt_rn(square) + eps)",
        EXACT_ARITHMETIC,
    ),
    "approximate root": Fault(_ADAM, "tl.sqrt_rn(", "tl.sqrt(", EXACT_ARITHMETIC),
    "fp fusion": Fault(
        "torch_ext_optim/_backends/triton/kernels.py",
        '"enable_fp_fusion": False',
        '"enable_fp_fusion": True',
        EXACT_ARITHMETIC,
    ),
    "small second moments": Fault(
        _ADAM, "new_states = (mean, square)", "new_states = (mean, square + 1e-12)", SECOND_MOMENT
    ),
    "no nesterov": Fault("triton_kernels/rules/sgd.py", "nesterov != 0", "nesterov == 2", PARITY),
    "tail mask": Fault(
        "triton_kernels/memory.py",
        "mask=span[1] < span[2], cache_modifier",
        "mask=span[1] <= span[2], cache_modifier",
        NEIGHBOURS,
    ),
    "masters truncated": Fault(_FORMATS, "(bits + 0x8000) >> 16", "bits >> 16", MASTERS),
    "biased 8-bit state": Fault(_FORMATS, "STREAM + 1, 21)", "STREAM + 1, 20)", PACKED_ROUNDING),
    "stochastic zeros": Fault(
        _FORMATS, "value != value, 0x7FC0, high", "value == value, 0, high", FOURTH_RULE
    ),
    "fp16 subnormals are not lifted": Fault(
        _FORMATS, "tl.maximum(magnitude, _LEAST_NORMAL_FP16)", "magnitude", FP16_ROUNDING
    ),
    "8-bit state takes any gradient": Fault(
        "triton_kernels/update.py", "tl.clamp(grad, -greatest, greatest)", "grad", PACKED_RANGE
    ),
    "same noise at every step": Fault(
        "triton_kernels/noise.py", "step * STEP_STRIDE", "step * 0", SAME_NOISE
    ),
    "a skipped step counts": Fault(
        "triton_kernels/prepare.py", "advance, live,", "advance, in_range,", SKIPPED_STEP
    ),
    "infinity is not skipped": Fault(
        "triton_kernels/norm.py", 'total < float("inf")', 'total <= float("inf")', SKIPPED_STEP
    ),
    "the norm overflows": Fault("triton_kernels/norm.py", " or GRAD.is_bf16()", "", HUGE_GRADIENTS),
    "gradients stay scaled": Fault("triton_kernels/update.py", " * unscale", "", LOSS_SCALING),
    "average's gain": Fault("triton_kernels/prepare.py", "1 - ema_decay", "ema_decay", AVERAGE),
    "muon without nesterov": Fault(_MUON, "nesterov != 0", "nesterov == 2", MUON_FIRST_PASS),
    "muon looks ahead from the old momentum": Fault(
        _MUON, "momentum * buffer", "momentum * states[0]", MUON_FIRST_PASS
    ),
    "muon interpolates from the far end": Fault(_MUON, "gain < 0.5", "gain < 2", MUON_NO_MOMENTUM),
    "every pass counts": Fault("triton_kernels/prepare.py", "by.to(DTYPE)", "1", MUON_COUNTS),
}

C_SOURCES = "torch_ext_optim/_backends/native/c"
C_FAULTS = {
    "no dampening": Fault("rules/sgd.h", "1 - dampening", "1", PARITY),
    "capped count": Fault("rules/adam.h", "pow(beta2, count)", "pow(beta2, fmin(count, 100))", LATE_STEP),
    "small second moments": Fault("rules/adam.h", "* grad * grad", "* grad * grad + 1e-12f", SECOND_MOMENT),
    "lost tail": Fault("update.h", "if (start < block.end)", "if (start + 1 < block.end)", PARITY),
    "long tail": Fault(
        "update.h", "{start, block.end - start}", "{start, block.end - start + 1}", NEIGHBOURS
    ),
    "bf16 truncated": Fault("memory.h", "0x7FFF + ((words)narrow", "((words)narrow", SIXTEEN_BIT),
    "masters truncated": Fault("formats.h", "SPLAT(words, 0x8000)", "SPLAT(words, 0)", MASTERS),
    "biased 8-bit state": Fault("formats.h", "draw(hash, 2, 21)", "draw(hash, 2, 20)", PACKED_ROUNDING),
    "stochastic zeros": Fault(
        "formats.h", "narrow, draw(hash, 0, 16", "narrow * 0, draw(hash, 0, 16", FOURTH_RULE
    ),
    "fp16 subnormals are not lifted": Fault(
        "formats.h", "magnitude < LEAST_NORMAL_FP16", "magnitude < 0", FP16_ROUNDING
    ),
    "8-bit state takes any gradient": Fault("update.h", "if (GREATEST_GRAD)", "if (0)", PACKED_RANGE),
    "no guard for NaN": Fault("memory.h", "PARAM != BFLOAT16 || GRAD != BFLOAT16", "PARAM != BFLOAT16", NAN),
    "same noise at every step": Fault("noise.h", "step * STEP_STRIDE", "step * 0", SAME_NOISE),
    "the norm forgets a batch": Fault("norm.h", "if (is_first) *norm = 0", "*norm = 0", NORM),
    "infinity is not skipped": Fault("norm.h", "!isfinite(*norm)", "isnan(*norm)", SKIPPED_STEP),
    "a skipped step keeps gradients": Fault("update.h", "zero_block(grads, block, GRAD)", "{}", SKIPPED_STEP),
    "muon without nesterov": Fault("rules/muon.h", "own.nesterov ?", "0 ?", MUON_FIRST_PASS),
    "muon forgets its momentum": Fault("rules/muon.h", "= states[0] = lerp", "= lerp", MUON_FIRST_PASS),
    "every pass counts": Fault("prepare.h", "ADDRESS], advance)", "ADDRESS], 1)", MUON_COUNTS),
    "threads overlap": Fault(
        "tables.h",
        "index < first + pass->blocks_a_turn",
        "index <= first + pass->blocks_a_turn",
        "backends/test_large_batches.py::test_every_element_is_stepped_once",
    ),
    "each thread starts over": Fault(
        "tables.h",
        "    Pass *pass = shared;",
        "    Pass own_pass = *(Pass *)shared, *pass = &own_pass;",
        THREADS,
    ),
}
