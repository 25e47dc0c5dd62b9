# One image serves as scheduler, worker and client, so that all have the same release.
#   docker build -f deploy/Dockerfile --target cpu -t cosegment:cpu .
#   docker build -f deploy/Dockerfile --target gpu -t cosegment:gpu .

FROM python:3.14-slim AS wheel
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY src src
COPY pipeline pipeline
COPY storage storage
COPY tasks tasks
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .

FROM python:3.14-slim AS base
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-cache-dir "$(ls /wheel/*.whl)[s3]"
# Volumes mounted at /cache and /data inherit this owner.
RUN useradd --create-home --uid 1000 cosegment && install -d -o cosegment /cache /data
ENV XDG_CACHE_HOME=/cache NUMBA_CACHE_DIR=/cache/numba CUPY_CACHE_DIR=/cache/cupy
WORKDIR /data
CMD ["cosegment", "--help"]

# CuPy's wheels include the CUDA libraries. The host provides the driver.
FROM base AS gpu
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-cache-dir "$(ls /wheel/*.whl)[gpu]"
USER 1000

FROM base AS cpu
USER 1000
