# Build from the root of the checkout: docker build -f deploy/Dockerfile .
FROM golang:1.26-alpine AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -ldflags='-w -s' -tags=nobadger,nomysql,nopgx -o /out/caddy ./cmd/caddy

FROM alpine:3
RUN apk add --no-cache ca-certificates tzdata \
	&& adduser -D -H -u 10001 caddy \
	&& install -d -o caddy -g caddy -m 700 /data
COPY --from=build /out/caddy /usr/local/bin/caddy
# Mount your own directory at /etc/caddy to replace this config.
COPY deploy/Caddyfile.default /etc/caddy/Caddyfile
USER caddy
# The ledger is /data/caddy/budget/ledger.db. Mount a named volume at /data:
# an anonymous one is left behind by "docker compose down" and "docker rm".
ENV XDG_DATA_HOME=/data XDG_CONFIG_HOME=/data
VOLUME /data
EXPOSE 80 443 443/udp
CMD ["caddy", "run", "--config", "/etc/caddy/Caddyfile"]
