"""The command line, which `autodiff/__main__.py` starts."""
