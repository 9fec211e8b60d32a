"""The package `gpuws._kernel` under a name of its own, so that importing it imports neither gpuws nor NumPy.

A Jupyter server should not pay for those, and a kernel must leave them until its notebook has set the environment.
"""

import os
import sys

__path__ = [os.path.join(os.path.dirname(__file__), "gpuws", "_kernel")]

if __name__ == "__main__":
    import gpuws_kernel  # noqa: F401  # While it can still be found in the working directory.

    if sys.path[0] == os.getcwd():  # The user's files must not hide ipykernel's. IPython adds the directory again.
        del sys.path[0]
    from gpuws_kernel.app import main

    main()
