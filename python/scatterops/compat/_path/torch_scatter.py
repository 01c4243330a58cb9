"""The launcher puts this folder on Python's path, so that a script's child processes find the drop-in."""

import scatterops.compat

scatterops.compat.install()
