"""The plant: wire protocol, aggregation, nights, model registry and broker. No torch, no ROS, no video."""
