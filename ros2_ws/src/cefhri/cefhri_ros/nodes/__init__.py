"""One module for each executable. `cefhri_ros.main` calls its `run_node(config, arguments)`."""
