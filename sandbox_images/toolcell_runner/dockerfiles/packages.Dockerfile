# A base image with a toolset's dependencies, which the worker has unpacked from wheels into site/.
ARG BASE
FROM ${BASE}
USER 0:0
ENTRYPOINT []
HEALTHCHECK NONE

# A sandbox's root is read-only, so whatever has no bytecode is compiled again at every start.
# The official Python images come without any.
RUN ["python3", "-I", "-S", "-c", "import compileall, os, re; compileall.compile_dir(os.path.dirname(os.__file__), quiet=2, workers=0, rx=re.compile('/(test|idlelib)/'))"]

# With -I and -S nothing in site/ is imported and no .pth file is run. Files that do not compile are passed over.
# site/ will come before the standard library, so old backports such as dataclasses and argparse must go.
COPY site /opt/toolcell/site
RUN ["python3", "-I", "-S", "-c", "import compileall, pathlib, py_compile, re, shutil, sys; \
[shutil.rmtree(path) if path.is_dir() else path.unlink() for path in pathlib.Path('/opt/toolcell/site').iterdir() if path.name.removesuffix('.py') in sys.stdlib_module_names]; \
compileall.compile_dir('/opt/toolcell/site', quiet=2, workers=0, rx=re.compile('/tests/'), invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)"]
