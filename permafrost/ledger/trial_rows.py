"""What a row of the ledger keeps for a holdout."""

from msgspec.structs import replace

from permafrost.dialects.usage import Usage
from permafrost.doctor.carry_over import Hits
from permafrost.ledger.rows import Row, labelled
from permafrost.lineage.snapshot import Snapshot
from permafrost.lineage.trial import Trial


def in_trial(
    row: Row, trial: Trial, usage: Usage, answered: Snapshot | None, hits: Hits
) -> tuple[Row, tuple[int, Hits] | None]:
    """The row with its arm, and the `own` to bill it with.

    `answered` is None unless the provider gave counts. A replay takes only its request's labels.
    """
    draw, is_request = trial.draw, row.kind == "request"
    is_guess = is_request and usage.prompt > 0 and (answered is None or usage.unknown > 0)
    labels = labelled(
        row.labels,
        arm=draw.arm,
        drawn=draw.day,
        holdout=repr(float(draw.fraction)),
        counts="none" * is_guess,
    )
    row = replace(row, labels=labels)
    if not (is_request and answered):
        return row, None
    calls, errors = trial.tool_calls, trial.tool_errors
    row = replace(row, conversations=int(trial.opens), tool_calls=calls, tool_errors=errors)
    prompt = max(0, usage.prompt - answered.promise.added)
    return row, None if is_guess else (prompt, hits)
