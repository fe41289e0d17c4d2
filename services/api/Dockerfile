# Build from the repository's root: `make images`.
ARG BASE=python:3.11-slim

FROM $BASE AS wheel
ARG PIP_INDEX_URL
ARG PIP_EXTRA_INDEX_URL
ARG PIP_FIND_LINKS
RUN pip install --no-cache-dir hatchling
WORKDIR /source
COPY . .
RUN pip wheel --no-deps --no-build-isolation --wheel-dir /wheel .

FROM $BASE
ARG PIP_INDEX_URL
ARG PIP_EXTRA_INDEX_URL
ARG PIP_FIND_LINKS
COPY constraints.txt services/api/requirements.txt /requirements/
RUN pip install --no-cache-dir --no-compile -c /requirements/constraints.txt -r /requirements/requirements.txt
COPY --from=wheel /wheel /wheel
# The imports prove that the requirements suffice, and leave bytecode for just the modules that a start needs.
RUN pip install --no-cache-dir --no-deps /wheel/*.whl \
    && python -c "import octavo._cli, octavo._gateway, octavo_api.server, octavo_api.fleet.endpoint_slices, \
octavo_api.tracing, uvloop; from transformers import AutoTokenizer"
ENV HOME=/tmp
USER 10001:10001
ENTRYPOINT ["octavo", "api"]
