"""The IPython extension: the only package that knows IPython."""
