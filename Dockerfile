# The last stage, which `docker build .` makes, holds the worker and the CLI.

# For docker-compose.yml. Google's image has no program to run a health check with.
FROM gcr.io/cloud-spanner-emulator/emulator:1.5.28 AS emulator
COPY --from=busybox:1.37.0-musl /bin/busybox /busybox

FROM --platform=$BUILDPLATFORM golang:1.26.8-bookworm AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETOS TARGETARCH
ENV CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH
RUN --mount=type=cache,target=/root/.cache/go-build \
    go build -trimpath -o /out/tideline-worker ./worker && \
    go build -trimpath -o /out/tideline ./starter

FROM alpine:3.22.1 AS worker
RUN adduser -D -u 10001 tideline && mkdir /data && chown tideline /data
COPY --from=build /out/ /usr/local/bin/
# A number, so that Kubernetes can tell that it is not root.
USER 10001
WORKDIR /data
# Set 0.0.0.0:9464 to let Prometheus scrape it from outside the container.
ENV TIDELINE_FILE_ROOT=/data TIDELINE_METRICS_ADDRESS=127.0.0.1:9464
HEALTHCHECK --interval=5s --timeout=5s --start-period=30s CMD ["tideline-worker", "--probe"]
ENTRYPOINT ["tideline-worker"]
