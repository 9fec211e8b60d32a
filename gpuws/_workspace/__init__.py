"""`GPUWorkspace` and the public functions. They check their arguments and call down."""
