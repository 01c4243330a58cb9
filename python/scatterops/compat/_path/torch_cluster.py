"""The launcher puts this folder on the path, so that child processes find the drop-in too."""

import scatterops.compat

scatterops.compat.install()
