"""The model families that ship with streamflow. Each uses only its public API."""
