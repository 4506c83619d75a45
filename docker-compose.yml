# EULERDB_PASSWORD=... docker compose up -d
# export EULERDB_URL=postgresql://postgres@127.0.0.1:5432/eulerdb PGPASSWORD=$EULERDB_PASSWORD
services:
  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_DB: eulerdb
      POSTGRES_PASSWORD: ${EULERDB_PASSWORD:?set EULERDB_PASSWORD to a password of your own}
    command: ["postgres", "-c", "shared_buffers=256MB", "-c", "max_wal_size=2GB"]
    ports:
      - "127.0.0.1:${EULERDB_PORT:-5432}:5432"
    volumes:
      - data:/var/lib/postgresql
    healthcheck:
      test: ["CMD", "pg_isready", "-h", "127.0.0.1", "-U", "postgres"]
      interval: 2s
      retries: 30

volumes:
  data:
