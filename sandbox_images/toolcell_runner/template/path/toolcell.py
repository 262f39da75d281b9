"""Lets a fresh interpreter, such as one that multiprocessing spawns, import a tool file."""

from toolcell_runner.authoring.stand_in import install_toolcell_module

install_toolcell_module()
