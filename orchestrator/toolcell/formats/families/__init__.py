"""One module for each family of models. A module here that defines `FAMILY` is all that a new one needs."""

from importlib import import_module
from pkgutil import iter_modules

from toolcell.formats.family import Family

FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (import_module(f"{__name__}.{module.name}").FAMILY for module in iter_modules(__path__))
}
