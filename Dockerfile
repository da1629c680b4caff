# For NVIDIA GPUs, build with --build-arg VARIANT=cuda. That torch brings its own CUDA libraries.
ARG VARIANT=cpu

FROM python:3.12-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
# The compiler builds the native kernel. It stays, since `solver.compile` and `train.compile` call it.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

FROM base AS torch-cpu
RUN pip install torch==2.13.0+cpu --extra-index-url https://download.pytorch.org/whl/cpu

FROM base AS torch-cuda
RUN pip install torch==2.13.0

FROM torch-${VARIANT}
COPY pyproject.toml setup.py MANIFEST.in README.md LICENSE /source/
COPY configs /source/configs
COPY haltode /source/haltode
# An install whose kernel did not compile would succeed, and then train ten times as slowly.
RUN pip install /source \
    && rm -rf /source \
    && python -c "from haltode.solvers.fused import native; assert native.kernel()"
RUN useradd --create-home --uid 10001 haltode && install -d -o haltode -g haltode /data

USER 10001
WORKDIR /data
VOLUME /data
ENV HALTODE_CACHE=/data/cache
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=10s --start-period=60s \
    CMD ["python", "-c", "import httpx; httpx.get('http://127.0.0.1:8000/healthz', trust_env=False).raise_for_status()"]
ENTRYPOINT ["haltode"]
CMD ["serve", "--host", "0.0.0.0", "--data-dir", "/data"]
