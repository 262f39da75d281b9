# Node and npm from the official image, for a base that lacks them.
ARG BASE
ARG NODE
FROM ${NODE} AS node
FROM ${BASE}
COPY --from=node /usr/local /opt/toolcell/node
ENV PATH=${PATH}:/opt/toolcell/node/bin
RUN ["npm", "--version"]
