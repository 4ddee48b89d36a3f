# For compose.yaml. All settings: docs/configuration.md.
plant: assembly
actions:
  - { id: pick, name: picking up a part }
  - { id: place, name: placing a part }

broker:
  host: coordinator
# Within the container. compose.yaml publishes the ports on 127.0.0.1 only.
page:
  host: 0.0.0.0
cell:
  # A trainer yields the CPU only to its own cell's recognizer, so leave cores for the other cells.
  threads: 2
  page:
    host: 0.0.0.0

night:
  window: 22:00-06:00
  # A container's own zone is UTC.
  time_zone: Europe/Berlin
