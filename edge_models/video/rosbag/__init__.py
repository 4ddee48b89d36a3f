"""The files of a ROS 2 bag, read without ROS and despite damage.

`rosbags` only deserializes the messages. Its `Reader` needs a directory's `metadata.yaml`, which a killed
recorder does not write, and raises at the first damaged record or database page. The `mcap` package's stream
reader stops there too, and cannot seek. The readers here continue after the damage, report the lost
messages, and index a file without a summary, so that a span is read without the rest.
"""
