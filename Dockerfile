# Any image with Python 3.11 or later as `python3`, and its venv module.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
# Extras from pyproject.toml, with commas. Empty for none.
ARG EXTRAS=otel
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src

# The dependencies get a layer of their own, which a change to the source leaves alone.
# pip's own bytecode goes by each file's time, and turns stale when a builder rounds that time.
COPY pyproject.toml constraints.txt ./
RUN python3 -c "import sys, tomllib; \
project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
extras = [project['optional-dependencies'][name] for name in sys.argv[1].replace(',', ' ').split()]; \
print(*sum(extras, project['dependencies']), sep='\n')" "${EXTRAS}" >requirements.txt \
    && python3 -m venv /opt/aw-serve \
    && /opt/aw-serve/bin/pip install --quiet --no-compile -c constraints.txt -r requirements.txt \
    && python3 -m compileall -qf --invalidation-mode unchecked-hash /opt/aw-serve/lib
COPY . .
RUN /opt/aw-serve/bin/pip install --quiet --no-compile --no-deps . \
    && python3 -m compileall -qf --invalidation-mode unchecked-hash /opt/aw-serve/lib/*/site-packages/aw_*

FROM ${BASE}
# The slim images have no bytecode for the standard library, and a read-only root can't keep any.
RUN python3 -m compileall -q --invalidation-mode unchecked-hash -x '/(tests?|site-packages)/' \
    "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
# A new volume that is mounted here takes this owner, so that `aw-serve console add-user` can write to it.
RUN install -d -o 10001 -g 10001 /var/lib/aw-serve
COPY --from=build /opt/aw-serve /opt/aw-serve
ENV PATH=/opt/aw-serve/bin:${PATH} \
    HOME=/tmp \
    PYTHONDONTWRITEBYTECODE=1 \
    PYTHONUNBUFFERED=1 \
    AW_SERVE_HTTP=0.0.0.0:9464
USER 10001:10001
EXPOSE 9464
HEALTHCHECK --interval=5s --timeout=6s --start-period=60s --retries=3 CMD ["python3", "-c", "\
import http.client, os, sys; \
link = http.client.HTTPConnection('127.0.0.1', int(os.environ['AW_SERVE_HTTP'].rpartition(':')[2]), timeout=5); \
link.request('GET', '/readyz'); \
answer = link.getresponse(); \
print(answer.read().decode(), end=''); \
sys.exit(answer.status != 200)"]
ENTRYPOINT ["aw-serve"]
