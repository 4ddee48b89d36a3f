"""ROS communication: message conversion, QoS matching, diagnostics and the network scope of topics."""
