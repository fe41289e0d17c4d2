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
# cuda or cpu. torch's CUDA build brings its own libraries and Triton, so one base serves both.
ARG DEVICE=cuda
# Triton compiles its launchers at run time, with a C compiler and Python's headers. NCCL loads the verbs libraries
# for RDMA. The CPU kernels use OpenMP.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 \
        $(test "$DEVICE" = cpu || echo gcc libc6-dev libibverbs1 ibverbs-providers) \
    && rm -rf /var/lib/apt/lists/*
RUN test "$DEVICE" = cpu || python -c "import os, sys, sysconfig; \
os.path.exists(sysconfig.get_path('include') + '/Python.h') or sys.exit('BASE lacks Python.h, which Triton needs')"
COPY constraints.txt services/worker/requirements.txt /requirements/
RUN torch=$(grep '^torch==' /requirements/constraints.txt)$(test "$DEVICE" = cuda || echo +cpu) \
    && pip install --no-cache-dir --no-compile -c /requirements/constraints.txt -r /requirements/requirements.txt $torch
COPY --from=wheel /wheel /wheel
# The imports prove that the requirements suffice, and leave bytecode for just the modules that a start needs.
RUN pip install --no-cache-dir --no-deps /wheel/*.whl \
    && python -c "import octavo._cli, octavo_worker.service, octavo_worker.startup.load, octavo_worker.link, \
numba; from huggingface_hub import snapshot_download"
# torch looks up the user's name, and this user has no entry in /etc/passwd. A download's bar goes to the log.
ENV HOME=/tmp USER=octavo TQDM_MININTERVAL=30
# Some device plugins mount the driver here, and do not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
ENTRYPOINT ["octavo", "worker"]
