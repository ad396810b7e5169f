"""Functions from trace to trace, one a file. `jitcore.pipeline` puts them in order."""
