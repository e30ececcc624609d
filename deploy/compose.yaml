# The gateway, and a network on each side of it. Add your own services:
#   pool: on the network "pool" only, with SWARM_BEE_API_URL=http://gateway:8082
#   bee:  on the network "bee" only
# Publish neither the pool's port nor Bee's API: Docker's published ports go
# around the host's firewall, and so around every limit.
name: caddy-budget

services:
  gateway:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    restart: unless-stopped
    environment:
      GATEWAY_SITE: ${GATEWAY_SITE:?the public name, such as gateway.example.com}
      POOL_ADDRESS: pool:8000
      BEE_ADDRESS: bee:1633
      WALLET_SITE: ":8082"
    ports: # not 8082, the wallet door, and not 2019, the admin endpoint
      - 80:80
      - 443:443
      - 443:443/udp
    volumes:
      - data:/data
      # The directory, because a mounted file goes stale when an editor replaces it.
      - ./config:/etc/caddy:ro
    networks: [pool, bee]
    read_only: true
    cap_drop: [ALL]
    sysctls:
      net.ipv4.ip_unprivileged_port_start: 0

networks:
  pool:
  bee:

volumes:
  data: # the ledger and the certificates; "docker compose down -v" deletes it
