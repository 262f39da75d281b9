# The runner comes last, so that a new version of toolcell installs no dependency again.
ARG BASE
FROM ${BASE}
COPY runner /opt/toolcell/runner
RUN ["python3", "-I", "-S", "-m", "compileall", "-q", "--invalidation-mode=unchecked-hash", "/opt/toolcell/runner"]
