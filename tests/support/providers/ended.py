class Ended:
    """A job, followed to its end."""

    def __init__(self, job):
        self.id = job.id
        self.result = job.result(timeout=120)
        self.events = job.history()

    def of(self, kind):
        return [event for event in self.events if event.type == kind]

    def text(self, step, kind="text"):
        """All that a step streamed."""
        return "".join(event.text for event in self.of(kind) if event.step == step)
