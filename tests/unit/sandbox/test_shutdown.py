"""`shutdown` relies on private functions of `threading` and `atexit`. This fails if Python changes them."""

import subprocess
import sys

PROGRAM = """
import atexit, os, threading, time
from toolcell_runner.template.shutdown import has_work_left, shut_down

print(has_work_left())
atexit.register(print, "handler")
print(has_work_left())
threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
shut_down(time.monotonic() + 60, keeps_files=False)
os._exit(0)
"""


def test_threads_are_joined_and_exit_handlers_run_without_the_interpreter_exiting():
    printed = subprocess.check_output([sys.executable, "-u", "-c", PROGRAM], text=True)

    assert printed.split() == ["False", "True", "thread", "handler"]


UNCLOSABLE = """
import gc, io, os, time
from toolcell_runner.template.shutdown import shut_down

gc.freeze()  # As the template does, which keeps the standard streams open.

class Upload(io.RawIOBase):
    def close(self):
        raise RuntimeError("no route")

upload, viewed = Upload(), io.BytesIO(b"pixels")
view = viewed.getbuffer()
shut_down(time.monotonic() + 60, keeps_files=True)
os._exit(0)
"""


def test_a_file_that_cannot_be_closed_does_not_crash_a_call_that_has_returned():
    ended = subprocess.run([sys.executable, "-u", "-c", UNCLOSABLE], text=True, stderr=subprocess.PIPE)

    assert ended.stderr == "A file that the tool left open could not be saved: no route\n"
    assert ended.returncode == 0
