# Built from the repository's root, through docker-bake.hcl or compose.yaml. See docs/operations/build-images.md.
ARG PYTHON_IMAGE=docker.io/library/python:3.12.15-slim-trixie
ARG MICROMAMBA_IMAGE=docker.io/mambaorg/micromamba:2.9.0
ARG REDIS_IMAGE=docker.io/library/redis:7.4.11-alpine
# `make local-images` replaces those, and gives a folder of wheels here and its index settings as the secret `indexes`.
ARG WHEELS_IMAGE=recipe
# Only for the target `team`.
ARG BASE_IMAGE=scratch

# What the layers of packages depend on. The code is not among it.
FROM scratch AS recipe
COPY pyproject.toml constraints.txt /
COPY compose/install /compose/
COPY compose/pins /compose/pins
COPY scripts/version.py /scripts/

FROM scratch AS code
COPY . /

FROM ${WHEELS_IMAGE} AS wheels


FROM ${REDIS_IMAGE} AS redis
USER 10001:10001
CMD ["redis-server"]


FROM ${PYTHON_IMAGE} AS base
RUN --mount=from=recipe,target=/src /src/compose/install system
ENV PATH=/opt/gpuyard/bin:$PATH \
    HOME=/var/lib/gpuyard \
    GPUYARD_HOME=/var/lib/gpuyard \
    GPUYARD_LOG_FORMAT=json \
    NUMBA_CACHE_DIR=/var/lib/gpuyard/numba
WORKDIR /var/lib/gpuyard
ENTRYPOINT ["/opt/gpuyard/bin/tini", "--", "/opt/gpuyard/bin/gpuyard"]


FROM base AS server
RUN --mount=from=recipe,target=/src --mount=from=wheels,target=/wheels --mount=type=secret,id=indexes \
    /src/compose/install --build=server packages
ARG GPUYARD_BUILD_VERSION
RUN --mount=from=code,target=/src --mount=from=wheels,target=/wheels --mount=type=secret,id=indexes \
    /src/compose/install --build=server gpuyard
USER 10001:10001
EXPOSE 8750
CMD ["server", "--host", "0.0.0.0"]


FROM base AS worker-cpu
RUN --mount=from=recipe,target=/src --mount=from=wheels,target=/wheels --mount=type=secret,id=indexes \
    /src/compose/install --build=cpu packages
ARG GPUYARD_BUILD_VERSION
RUN --mount=from=code,target=/src --mount=from=wheels,target=/wheels --mount=type=secret,id=indexes \
    /src/compose/install --build=cpu gpuyard
LABEL gpuyard.build=cpu
USER 10001:10001
CMD ["worker"]


FROM base AS cuda
ARG BUILD=cuda12
RUN --mount=from=recipe,target=/src --mount=from=wheels,target=/wheels --mount=type=secret,id=indexes \
    /src/compose/install --build="$BUILD" packages
# GKE mounts the driver in /usr/local/nvidia. NVIDIA_VISIBLE_DEVICES stays unset: `all` would give a pod that asked
# for no card every card of its node.
ENV GPUYARD_KERNELS=/opt/gpuyard/kernels \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/opt/gpuyard/nvrtc \
    PATH=$PATH:/usr/local/nvidia/bin \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
LABEL gpuyard.build=$BUILD

FROM cuda AS kernels
ARG BUILD=cuda12
ARG ARCHITECTURES
RUN --mount=from=code,target=/src --mount=from=wheels,target=/wheels --mount=type=secret,id=indexes \
    /src/compose/install --build="$BUILD" --arch="$ARCHITECTURES" gpuyard kernels


FROM cuda AS worker-cuda
ARG BUILD=cuda12
ARG GPUYARD_BUILD_VERSION
RUN --mount=from=code,target=/src --mount=from=wheels,target=/wheels --mount=type=secret,id=indexes \
    /src/compose/install --build="$BUILD" gpuyard
COPY --from=kernels /opt/gpuyard/kernels /opt/gpuyard/kernels
ARG ARCHITECTURES
LABEL gpuyard.architectures=$ARCHITECTURES
USER 10001:10001
CMD ["worker"]


FROM cuda AS worker-cuda-torch
ARG BUILD=cuda12
ARG TORCH_INDEX
RUN --mount=from=recipe,target=/src --mount=from=wheels,target=/wheels --mount=type=secret,id=indexes \
    /src/compose/install --build="$BUILD" --torch-index="$TORCH_INDEX" compiler torch
ARG GPUYARD_BUILD_VERSION
RUN --mount=from=code,target=/src --mount=from=wheels,target=/wheels --mount=type=secret,id=indexes \
    /src/compose/install --build="$BUILD" gpuyard
COPY --from=kernels /opt/gpuyard/kernels /opt/gpuyard/kernels
ARG ARCHITECTURES
LABEL gpuyard.architectures=$ARCHITECTURES
USER 10001:10001
CMD ["worker"]


# For `make wheels`.
FROM base AS download
ARG BUILD
ARG TORCH_INDEX
ARG WITH_TORCH
RUN --mount=from=recipe,target=/src --mount=from=wheels,target=/wheels --mount=type=secret,id=indexes \
    /src/compose/install --build="$BUILD" --torch-index="$TORCH_INDEX" wheels ${WITH_TORCH:+torch_wheels}

FROM scratch AS downloaded
COPY --from=download /opt/gpuyard/wheels /


FROM ${MICROMAMBA_IMAGE} AS micromamba

# A team's image may have an old Python or none, so this /opt/gpuyard brings its own.
FROM ${PYTHON_IMAGE} AS portable
COPY --from=micromamba /bin/micromamba /usr/local/bin/
ARG BUILD=cuda12
RUN --mount=from=recipe,target=/src --mount=from=wheels,target=/wheels --mount=type=secret,id=indexes \
    /src/compose/install --build="$BUILD" python packages
ARG ARCHITECTURES
ARG GPUYARD_BUILD_VERSION
RUN --mount=from=code,target=/src --mount=from=wheels,target=/wheels --mount=type=secret,id=indexes \
    /src/compose/install --build="$BUILD" --arch="$ARCHITECTURES" gpuyard kernels
ARG BASE_IMAGE
RUN test "$BASE_IMAGE" != scratch || { echo "Set BASE_IMAGE to the image that gpuyard goes on top of." >&2; exit 2; }

FROM ${BASE_IMAGE} AS team
USER 0:0
COPY --from=portable /opt/gpuyard /opt/gpuyard
# Before any ARG or ENV, since it lists the image's own variables. In this form the image's SHELL plays no part.
RUN --mount=from=recipe,target=/run/gpuyard-src ["/run/gpuyard-src/compose/install", "adopt"]
ENV PATH=$PATH:/opt/gpuyard/bin:/usr/local/nvidia/bin \
    HOME=/var/lib/gpuyard \
    GPUYARD_HOME=/var/lib/gpuyard \
    GPUYARD_LOG_FORMAT=json \
    NUMBA_CACHE_DIR=/var/lib/gpuyard/numba \
    GPUYARD_KERNELS=/opt/gpuyard/kernels \
    LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64:/opt/gpuyard/nvrtc \
    NVIDIA_DRIVER_CAPABILITIES=${NVIDIA_DRIVER_CAPABILITIES:-compute,utility}
ARG BUILD=cuda12
ARG ARCHITECTURES
LABEL gpuyard.build=$BUILD gpuyard.architectures=$ARCHITECTURES
WORKDIR /var/lib/gpuyard
USER 10001:10001
HEALTHCHECK NONE
ENTRYPOINT ["/opt/gpuyard/bin/tini", "--", "/opt/gpuyard/bin/gpuyard"]
CMD ["worker"]
