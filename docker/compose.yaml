# A complete plant on one machine: a coordinator and three cells. docs/deploying.md has the steps.
name: cefhri

x-common: &common
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  configs: [{ source: plant, target: /etc/cefhri/plant.yaml }]

x-cell: &cell
  <<: *common
  build: { context: .., dockerfile: docker/cell.Dockerfile }
  # Frames go through shared memory, 32 MB for each node.
  shm_size: 512m
  # Lets the trainer use SCHED_IDLE, which it must be able to leave when other programs starve it.
  ulimits: { nice: 20 }
  stop_grace_period: 30s

services:
  coordinator:
    <<: *common
    build: { context: .., dockerfile: docker/coordinator.Dockerfile }
    volumes: [coordinator:/var/lib/cefhri]
    ports: ["127.0.0.1:18840:18840"]

  press:
    <<: *cell
    environment: { CEFHRI_CELL: press, CEFHRI_SOURCE: "${PRESS_SOURCE:?Set it to a camera's URL.}" }
    volumes: [press:/var/lib/cefhri]
    ports: ["127.0.0.1:18851:18850"]

  weld:
    <<: *cell
    environment: { CEFHRI_CELL: weld, CEFHRI_SOURCE: "${WELD_SOURCE:?Set it to a camera's URL.}" }
    volumes: [weld:/var/lib/cefhri]
    ports: ["127.0.0.1:18852:18850"]

  pack:
    <<: *cell
    environment: { CEFHRI_CELL: pack, CEFHRI_SOURCE: "${PACK_SOURCE:?Set it to a camera's URL.}" }
    volumes: [pack:/var/lib/cefhri]
    ports: ["127.0.0.1:18853:18850"]

configs:
  plant: { file: ./plant.yaml }

volumes: { coordinator: {}, press: {}, weld: {}, pack: {} }
