"""Fresh seeds for a child, which would otherwise draw the same numbers as every other."""

import gc
import os
import random
import sys
from collections.abc import Callable


def find_reseeders() -> list[Callable[[], object]]:
    """One for each generator that the template holds. The `random` module reseeds its own."""
    reseeders: list[Callable[[], object]] = [
        each.seed for each in gc.get_objects() if type(each) is random.Random and each.seed != random.seed
    ]
    if numpy_random := sys.modules.get("numpy.random"):
        reseeders.append(lambda: numpy_random.seed(memoryview(os.urandom(16)).cast("I").tolist()))
    if torch := sys.modules.get("torch"):
        reseeders.append(torch.seed)
    return reseeders
