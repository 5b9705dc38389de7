"""How many answers it takes to believe a model."""

from collections.abc import Awaitable, Callable

from permafrost.providers.findings import Verdict

TRIALS = 16
FORGIVEN = 1  # wrong answers that still give a yes
DAMNING = 4  # wrong answers that give a no

Trial = Callable[[int], Awaitable[bool]]  # it is given its number, by which it varies its words


async def verdict(trial: Trial, control: Trial) -> Verdict:
    """The control asks the same in the ordinary way. If it fails too, the form is not at fault."""
    wrong = await _wrong_answers(trial, DAMNING)
    if wrong <= FORGIVEN:
        return "yes"
    if wrong < DAMNING or await _wrong_answers(control, FORGIVEN + 1) > FORGIVEN:
        return "unclear"
    return "no"


async def _wrong_answers(trial: Trial, enough: int) -> int:
    wrong = 0
    for number in range(TRIALS):
        wrong += not await trial(number)
        if wrong == enough:
            break
    return wrong
