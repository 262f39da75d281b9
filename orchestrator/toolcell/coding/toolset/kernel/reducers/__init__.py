"""How objects are pickled, where cloudpickle would bring back something that is subtly different.

The tables name a class by its package, so that no library has to be imported. Each applies to subclasses too.
"""

from . import arrays, code, objects, resources
from .base import Reducer

_REDUCERS = arrays.REDUCERS | code.REDUCERS | objects.REDUCERS | resources.REDUCERS


def find_reducer(kind: type) -> Reducer | None:
    names = (f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__)
    return next(filter(None, map(_REDUCERS.get, names)), None)
