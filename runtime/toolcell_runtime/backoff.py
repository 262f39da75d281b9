"""How long to wait before trying again."""


def backoff(attempt: int, jitter: float, *, first_seconds: float, most_seconds: float = 60) -> float:
    """It doubles with each attempt from 1. `jitter`, from 0 to 1, picks from half of that to all of it."""
    from tenacity import RetryCallState, Retrying, wait_exponential  # A role starts sooner without it.

    # The ledger does the waiting, and not a loop in this process, so only tenacity's strategy is used.
    state = RetryCallState(Retrying(), None, (), {})
    state.attempt_number = attempt
    return wait_exponential(first_seconds, most_seconds)(state) * (1 + jitter) / 2
