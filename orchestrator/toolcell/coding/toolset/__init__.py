"""An ordinary toolset. `CodeTools.pack` ships this folder to a sandbox as source."""
