"""The MQTT connection, the Mosquitto broker and its access control list."""
