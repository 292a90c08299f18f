"""Which tests run in Triton's interpreter, where a step takes a hundred times as long as elsewhere.

The C kernel shares all its host code with the Triton kernels. So where a test also runs on the C kernel,
the interpreter repeats it only if it is listed here, for checking the Triton kernels' own code.
Nothing is left out on a GPU, without a C compiler, or with `--interpret-all`.
"""

import re

from . import CUDA, NATIVE, TRITON, runs_on

EVERY_CASE = ""
# Each test's name, and a pattern that selects among its cases.
KERNEL_TESTS = {
    # The rules, their hyperparameters and the dtypes.
    "test_one_step_is_one_update": EVERY_CASE,
    "test_weights_and_state_match": "float32|float64-(SGD|AdamW)",
    "test_16_bit_is_fp32_arithmetic_rounded_once": "nesterov|amsgrad|AdamW-{}",
    "test_bf16_decay_factor_is_not_rounded": EVERY_CASE,
    "test_fp16_zero_gradient_stays_finite": EVERY_CASE,
    "test_mixed_dtypes_and_gradient_dtypes": EVERY_CASE,
    "test_nan_and_inf_spread_as_in_torch": EVERY_CASE,
    "test_groups_and_gradients_that_come_and_go": "AdamW",
    "test_each_of_many_groups_has_its_own_rate": "SGD",
    "test_schedulers": "True-one_cycle",
    "test_the_bias_correction_late_in_a_run": EVERY_CASE,
    "test_a_shared_count_of_any_dtype_is_advanced_in_place": "False",
    "test_a_tiny_eps_does_not_vanish": EVERY_CASE,
    "test_gradients_are_left_alone": "maximize",
    "test_eps_hat": "AdamW",
    "test_lr_in_momentum": "float32",
    "test_it_steps_and_resumes_on_every_backend": EVERY_CASE,
    "test_it_gets_the_formats_for_nothing": EVERY_CASE,
    "test_released_checkpoints_still_load": EVERY_CASE,
    "test_threads_take_turns_at_one_optimizer": EVERY_CASE,
    # Tails, alignment, and the way from a block to its tensor.
    "test_every_pairing_of_layouts": "contiguous-misaligned|misaligned-contiguous",
    "test_neighbouring_memory_is_untouched": EVERY_CASE,
    "test_empty_and_scalar_tensors": "AdamW",
    "test_every_element_is_stepped_once": "many",
    "test_more_than_2_to_the_31_elements": EVERY_CASE,
    # The norm, clipping, skipping, zeroing and unscaling.
    "test_every_combination": r"AdamW-\w+\]|skip_nonfinite\+zero_grads",
    "test_the_norm_spans_dtypes_and_leaves_gradients_alone": "SGD",
    "test_huge_finite_gradients_are_clipped_and_not_skipped": EVERY_CASE,
    "test_clipping_does_not_hide_a_bad_gradient": EVERY_CASE,
    "test_an_infinite_limit_only_measures": EVERY_CASE,
    "test_a_skipped_step_changes_no_bit": "AdamW-True-nan|SGD-False-inf|stochastic",
    "test_a_skipped_first_step_leaves_the_next_one_first": "None",
    "test_grad_scaler": "AdamW.*False-True",
    "test_fused_scaling_takes_fp16_gradients_with_master_weights": EVERY_CASE,
    "test_zero_grads_clears_an_overflow_under_grad_scaler": "SGD",
    "test_a_wider_gradient_is_read_before_it_is_zeroed": EVERY_CASE,
    "test_the_second_moment_is_of_the_clipped_gradient": EVERY_CASE,
    # Updates that are written apart from the weights.
    "test_matches_torch": "True",
    "test_an_update_keeps_what_a_bf16_weight_would_round_away": EVERY_CASE,
    "test_a_skipped_step_writes_zero_updates": "AdamW",
    # The formats, the noise and the average.
    "test_the_master_follows_torch_in_fp32": "AdamW",
    "test_the_master_is_exactly_our_fp32_weight": "SGD",
    "test_every_kind_of_fp32_value_survives_import_a_step_and_export": EVERY_CASE,
    "test_overwritten_weights_take_effect": EVERY_CASE,
    "test_a_step_reads_every_word_as_specified_and_can_write_it_back": EVERY_CASE,
    "test_both_fields_are_rounded_without_bias": "-0.2|12",
    "test_the_kernel_stores_what_the_tensor_ops_store": EVERY_CASE,
    "test_state_has_that_many_bits_whatever_the_dtype": EVERY_CASE,
    "test_a_bad_gradient_shows_in_the_weight_and_leaves_a_valid_word": EVERY_CASE,
    "test_each_value_goes_to_a_neighbour_and_is_right_on_average": "AdamW",
    "test_huge_gradients_do_not_enlarge_steps": "False",
    "test_the_noise_keeps_changing": EVERY_CASE,
    "test_all_backends_draw_the_same_noise": EVERY_CASE,
    "test_every_16_bit_value_survives_a_step_of_zero": EVERY_CASE,
    "test_fp16_is_unbiased_at_every_magnitude": EVERY_CASE,
    "test_noise_does_not_push_the_largest_value_to_infinity": EVERY_CASE,
    "test_it_follows_the_full_precision_weights": "AdamW",
    "test_it_sees_a_bf16_weight_before_it_is_rounded": EVERY_CASE,
    # Muon's two passes.
    "test_muon_follows_its_formula": "defaults",
    "test_the_momentum_pass_advances_the_momentum_and_writes_the_direction": EVERY_CASE,
    "test_without_momentum_the_buffer_is_exactly_the_gradient": EVERY_CASE,
    "test_the_weight_pass_decays_and_moves_the_weight_with_one_rounding": "bfloat16",
    "test_clipping_acts_on_all_gradients_and_not_on_the_orthogonalised_update": "both",
    "test_a_bad_gradient_in_either_kind_of_group_skips_both": "six-bytes",
    "test_a_cut_changes_no_bit_and_counts_advance_once": "stochastic",
    "test_muon_draws_the_same_noise_on_every_backend": EVERY_CASE,
    "test_released_muon_checkpoints_still_load": "master",
}


def is_interpreted(item):
    return not CUDA and runs_on(item, TRITON)


def checks_the_kernels(item):
    pattern = KERNEL_TESTS.get(item.originalname)
    return pattern is not None and re.search(pattern, item.name) is not None


def redundant_cases(items):
    """The interpreted cases that would only repeat what the C kernel's cases show of the host code."""
    on_the_c_kernel = {item.function for item in items if runs_on(item, NATIVE)}
    return {
        item
        for item in items
        if is_interpreted(item) and item.function in on_the_c_kernel and not checks_the_kernels(item)
    }


def skip_repeated_patching():
    """Halves the interpreter's time.

    A launch replaces the functions of `triton.language` with interpreted ones, and every nested call does so
    again. Only Triton's own helpers need that, since they see another module than our kernels do.
    """
    from triton.runtime.interpreter import InterpretedFunction

    patch_and_call = InterpretedFunction.__call__

    def call(self, *args, **kwargs):
        if self.fn.__module__.startswith("triton."):
            return patch_and_call(self, *args, **kwargs)
        return self.rewrite()(*args, **kwargs)

    InterpretedFunction.__call__ = call
