"""What `./run quick` leaves out, besides the tests that are marked as slow where they are written."""

from . import ATEN, GPU_FOREACH, ROOT, interpreter, runs_on

SLOW_PATHS = [ROOT / "tests" / "stacks", ROOT / "tests" / "checkpoints" / "test_damaged_checkpoints.py"]
# These two share most of their code with the plain foreach path.
SLOW_IMPLEMENTATIONS = [ATEN, GPU_FOREACH]
# The only tests that a quick run takes through Triton's interpreter.
INTERPRETED_TESTS = {
    "test_one_step_is_one_update",
    "test_the_bias_correction_late_in_a_run",
    "test_it_gets_the_formats_for_nothing",
    "test_the_second_moment_is_of_the_clipped_gradient",
    "test_a_skipped_first_step_leaves_the_next_one_first",
    "test_the_momentum_pass_advances_the_momentum_and_writes_the_direction",
}


def leaves_out(item):
    return (
        any(item.path.is_relative_to(path) for path in SLOW_PATHS)
        or any(runs_on(item, implementation) for implementation in SLOW_IMPLEMENTATIONS)
        or (interpreter.is_interpreted(item) and item.originalname not in INTERPRETED_TESTS)
    )
