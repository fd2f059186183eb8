"""The topology files that ship with streamflow."""
