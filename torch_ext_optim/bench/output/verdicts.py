"""What a case shows, in words. No difference is claimed that the noise could explain."""

import statistics

from ..timing.contenders import PLAIN_BF16, is_ours
from .compare import (
    TIE,
    TOO_NOISY,
    Record,
    baseline,
    best_rival,
    doubt,
    fastest_other,
    figure,
    speed_ups_by_process,
    was_busy,
)

# A rival that moves under this share of the weights that ours moves is not doing the same job.
_FAR_FEWER = 0.8


def _difference(speed_ups: list[float]) -> str:
    """Such as "takes 2.00x (1.90x to 2.20x) as long", with a range if several processes ran."""
    is_faster = statistics.median(speed_ups) > 1
    factors = speed_ups if is_faster else [1 / speed_up for speed_up in speed_ups]
    factor = f"{statistics.median(factors):.2f}x"
    if len(factors) > 1:
        factor += f" ({min(factors):.2f}x to {max(factors):.2f}x)"
    return f"is {factor} as fast" if is_faster else f"takes {factor} as long"


def _speed_sentence(case: Record, name: str, rival: str, rival_words: str) -> str:
    reservation = doubt(case, name, rival)
    if not reservation:
        return f"{name} {_difference(speed_ups_by_process(case, name, rival))} as {rival_words}."
    if reservation == TIE:
        return f"{name} ties with {rival_words}."
    return f"The times vary too much to compare {name} with {rival_words}."


def _our_right_rows(case: Record) -> list[str]:
    return [name for name in case["results"] if is_ours(name) and figure(case, name, "wall_ms")]


def _rival_of(case: Record, name: str) -> str | None:
    return best_rival(case, name) or baseline(case, name)


def _introduction(case: Record, name: str, rival: str) -> str:
    """The rival's name, and what a reader must know to weigh it against `name`."""
    ours_moved, rival_moved = figure(case, name, "moved_share"), figure(case, rival, "moved_share")
    if ours_moved and rival_moved is not None and rival_moved < _FAR_FEWER * ours_moved:
        return f"{rival}, which moves only {rival_moved:.0%} of the weights"
    return f"{rival}, the best rival" if rival == best_rival(case, name) else f"the plain step, {rival}"


def _speed_sentences(case: Record) -> list[str]:
    """About our first row that has a rival, and about a faster row of ours with the same format."""
    rivals = {name: rival for name in _our_right_rows(case) if (rival := _rival_of(case, name))}
    if not rivals:
        return []
    first, rival = next(iter(rivals.items()))
    sentences = [_speed_sentence(case, first, rival, _introduction(case, first, rival))]
    alike = [name for name in rivals if figure(case, name, "differs") == figure(case, first, "differs")]
    fastest = min(alike, key=lambda name: figure(case, name, "wall_ms"))
    if fastest != first and doubt(case, fastest, first) is None:
        sentences.append(_speed_sentence(case, fastest, rival, rival))
    return sentences


def _memory_sentences(case: Record) -> list[str]:
    """People choose a low-memory format in place of the plain step, so compare our leanest row with that."""
    measured = [name for name in _our_right_rows(case) if figure(case, name, "peak_bytes")]
    plain = fastest_other(case, differs=None) or fastest_other(case, PLAIN_BF16)
    if not (measured and plain):
        return []
    leanest = min(measured, key=lambda name: figure(case, name, "peak_bytes"))
    share = figure(case, leanest, "peak_bytes") / figure(case, plain, "peak_bytes")
    sentence = f"{leanest} needs {share:.0%} of the memory of {plain}"
    if doubt(case, leanest, plain) is None:
        sentence += f", and {_difference(speed_ups_by_process(case, leanest, plain))}"
    return [f"{sentence}."]


def verdict(case: Record) -> str:
    """Up to three sentences, each on its own line."""
    if not _our_right_rows(case):
        return "Verdict: none, since no row of ours gave a right result."
    sentences = _speed_sentences(case) + _memory_sentences(case)
    if not sentences:
        return "Verdict: no rival here computes the same thing as ours."
    return "Verdict: " + "\n         ".join(sentences)


def busy_warning(case: Record) -> str | None:
    if was_busy(case):
        return (
            f"The machine is too busy to tell: the benchmark spent {case['waiting_share']:.0%} of its time "
            "waiting for a core. Run it again when nothing else is running."
        )
    noises = [result["noise"] for result in case["results"].values()]
    if noises and statistics.median(noises) > TOO_NOISY:
        return (
            "The machine is too busy to tell small differences: a typical row's noise is "
            f"{statistics.median(noises):.0%}. Run it again when nothing else is running, and with at least "
            "5 --rounds. The memory figures hold all the same."
        )
    return None
