# Lets `docker compose up` work from here. See docs/operations/run-with-compose.md.
name: gpuyard
include: [compose/compose.yaml]
