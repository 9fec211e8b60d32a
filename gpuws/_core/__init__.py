"""The workspace, with no knowledge of IPython."""
