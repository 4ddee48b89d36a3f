# One file for the coordinator and every cell. All settings: docs/configuration.md.
plant: assembly

# Clips are labelled with the id, so a name can be reworded later. `idle` is always added.
actions:
  - id: pick
    name: picking up a part
  - id: place
    name: placing a part
  - id: screw
    name: using a screwdriver
  - id: wave
    name: waving a hand

# The coordinator starts a broker. For cells on other machines, say where they reach it.
# broker:
#   host: coordinator.example.com

cell:
  # region: [0.25, 0, 1, 1]  # left, top, right, bottom: the part of the frame that the model receives
  # With zones, only people whose feet are in one count. The first zone has priority.
  # An area is a rectangle as above, or a list of [x, y] corners, in fractions of the whole frame.
  # zones:
  #   bench: [0.5, 0.3, 1, 1]
  #   conveyor: [[0.25, 1], [0.35, 0.5], [0.5, 0.5], [0.5, 1]]
  # Nobody in a mask counts, such as in an aisle or on a screen.
  # masks:
  #   - [0.8, 0, 1, 0.25]
  buffer_mb: 10000
  # Several cameras share one model. Each has its own topics: left/image, left/action and so on.
  # cameras: [left, right]

night:
  window: 22:00-06:00
  # time_zone: Europe/Berlin
  min_cells: 1
