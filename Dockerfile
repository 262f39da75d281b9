# The image of toolcell's own services. The sandboxes' Dockerfiles are in sandbox_images/.
ARG BASE=python:3.13-slim
FROM ${BASE}
# More to install, such as a provider's SDK: "pydantic-ai-slim[bedrock]".
ARG PACKAGES=
COPY . /src
RUN python3 -m pip install --no-cache-dir --constraint /src/constraints.txt /src ${PACKAGES} && rm -r /src
ENV TOOLCELL_HOME=/data UV_CACHE_DIR=/data/uv
ENTRYPOINT ["toolcell"]
