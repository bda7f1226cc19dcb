# One image for the learner, the actors and TensorBoard. Build it from the repository's root.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS dependencies
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_FIND_LINKS=/wheelhouse
COPY docker/wheelhouse /wheelhouse
WORKDIR /source
COPY pyproject.toml constraints.txt ./
# With wheels in the wheelhouse, no index is asked. A torch that the base image has is kept if it is the pinned one.
RUN python3 -m venv --system-site-packages /opt/venv \
 && if ls /wheelhouse/*.whl >/dev/null 2>&1; then pip config --global set global.no-index true; fi \
 && pip install --no-deps -c constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch \
 && python -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*project['dependencies'], *project['optional-dependencies']['prometheus'], sep='\n')" > requirements.txt \
 && pip install -c constraints.txt -r requirements.txt

FROM dependencies AS package
RUN command -v gcc || (apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev)
COPY LICENSE README.md hatch_build.py ./
COPY impala impala
RUN CC=gcc pip install --no-deps --prefix /package . && ls /package/lib/*/*-packages/impala/native/*.so

FROM ${BASE_IMAGE}
ENV PATH=/opt/venv/bin:$PATH HOME=/tmp USER=impala
COPY --from=dependencies /opt/venv /opt/venv
COPY --from=package /package /opt/venv
COPY docker/entrypoint.sh /entrypoint.sh
WORKDIR /code
USER 1000:1000
ENTRYPOINT ["sh", "/entrypoint.sh"]
CMD ["impala", "--help"]
