# The coordinator and its broker. From the repository's root:
#   docker build -f docker/coordinator.Dockerfile -t cefhri-coordinator .
FROM python:3.15-slim

RUN --mount=target=/src \
    apt-get update && apt-get install -y --no-install-recommends mosquitto && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir "/src[coordinator]" \
    && /src/docker/add-user.sh

USER cefhri
WORKDIR /var/lib/cefhri
VOLUME /var/lib/cefhri
ENV CEFHRI_CONFIG=/etc/cefhri/plant.yaml
EXPOSE 18830 18840
HEALTHCHECK CMD ["cefhri", "status"]
CMD ["cefhri", "coordinator"]
