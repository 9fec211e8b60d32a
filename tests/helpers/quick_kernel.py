"""Starts an ordinary ipykernel without debugpy, which no test uses and which takes a quarter of the start."""

import sys

if __name__ == "__main__":
    del sys.path[0]  # As ipykernel_launcher does. IPython adds the working directory again.
    sys.modules["debugpy"] = None
    import ipykernel.debugger
    import ipykernel.kernelapp

    del sys.modules["debugpy"]
    ipykernel.kernelapp.launch_new_instance()
