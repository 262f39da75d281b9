"""Exceptions, by whose fault they are. A failed call is not among them: that is a result."""


class ToolcellError(Exception):
    """Carries a message for a person, which names the cause and the remedy."""


class UsageError(ToolcellError):
    """The caller asked for something that cannot work."""


class LoadError(UsageError):
    """A toolset cannot be read, built or imported."""


class NotFoundError(UsageError):
    """The tenant has no such job, toolset, workspace or file."""


class KeyClashError(UsageError):
    """An idempotency key has been used for a different request."""

    earlier: str | None = None
    """If it was used for a job: which, and how that differs."""


class UnavailableError(ToolcellError):
    """Docker, Redis, the store or a role is missing or broken."""


class BusyError(UnavailableError):
    """Nothing was submitted, because Redis is nearly full or the tenant has its most work in flight."""


class QuotaError(ToolcellError):
    """Nothing was submitted, because the tenant has used up something that the operator limits."""
