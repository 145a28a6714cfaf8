# From the repository's root: docker build -f deploy/Dockerfile -t slotgraph .
# Then, with a secret in SLOTGRAPH_TOKEN, without which it does not start:
# docker run -e SLOTGRAPH_TOKEN -p 127.0.0.1:8000:8000 -v "$PWD/run:/run-folder:ro" slotgraph

# This image has the compiler that the C++ core needs.
FROM python:3.12 AS build
COPY . /source
RUN python -m venv /venv && /venv/bin/pip install --no-cache-dir '/source[serve,kafka]'

FROM python:3.12-slim
COPY --from=build /venv /venv
ENV PATH=/venv/bin:$PATH XDG_CACHE_HOME=/tmp/cache
USER 10000
EXPOSE 8000
ENTRYPOINT ["slotgraph", "serve", "/run-folder", "--host", "0.0.0.0", "--port", "8000"]
CMD ["--watch"]
