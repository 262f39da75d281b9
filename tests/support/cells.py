"""Cells that tests of the server and of the commands both run."""

import base64

PICTURE = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
)
SHOW_PICTURE = f"from IPython.display import Image, display; display(Image({PICTURE!r}))"
# The host cannot exist, and the gate refuses it by name.
FETCH = "import urllib.request; urllib.request.urlopen('http://shop.invalid/')"
