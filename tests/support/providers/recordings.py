"""Real providers' traffic, which is kept beside the checkout."""

import json

from tests.support.components import shared_path
from tests.support.providers.protocol import Raw


def recording_names():
    folder = shared_path("providers/recorded")
    return sorted(path.relative_to(folder).with_suffix("").as_posix() for path in folder.glob("*/*.json"))


def interactions(name):
    return json.loads(shared_path(f"providers/recorded/{name}.json").read_text("utf-8"))["interactions"]


def recorded_replies(name):
    return [Raw(one["response"]["body"], one["response"]["status"]) for one in interactions(name)]
