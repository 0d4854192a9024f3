# docs/docker.md says how to build and run this.
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}

# Triton and torch.compile build their launchers on first use.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc g++ libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

# Before the code, so that a change to it does not install torch again. If wheels/ has wheels, only they are used.
COPY docker/requirements.lock /opt/h3run/
RUN --mount=type=bind,source=wheels,target=/wheels \
    if ls /wheels/*.whl >/dev/null 2>&1; then export PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels; fi \
    && pip install --no-cache-dir --no-deps -r /opt/h3run/requirements.lock

COPY pyproject.toml README.md /src/
COPY configs /src/configs
COPY patches /src/patches
COPY h3run /src/h3run
COPY examples /opt/h3run/examples
COPY docker/health.py /opt/h3run/
RUN pip install --no-cache-dir --no-index --no-build-isolation "/src[fa3]" \
    && rm -rf /src \
    && chmod -R a+rX /opt/h3run \
    && useradd --uid 1000 --no-create-home h3run \
    && install -d -m 1777 /work /cache /cache/hub /cache/h3run

ARG COMMIT=
# USER and HOME are for `--user` with an id that has no account: torch asks for both.
ENV H3RUN_COMMIT=${COMMIT} HF_HOME=/cache USER=h3run HOME=/tmp
USER 1000
VOLUME /cache
WORKDIR /work
EXPOSE 8000
# Hashing and loading the weights for the first time takes minutes.
HEALTHCHECK --start-period=30m --timeout=10s CMD ["python", "/opt/h3run/health.py"]
ENTRYPOINT ["h3run"]
CMD ["--help"]
