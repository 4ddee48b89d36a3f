"""The plant's status overview and Prometheus metrics."""
