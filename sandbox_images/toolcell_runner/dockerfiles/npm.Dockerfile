# A toolset's npm packages, as a build's sandbox installed them. None of their code runs here.
ARG BASE
FROM ${BASE}
COPY npm /opt/toolcell/npm
