import nvfuser_direct  # noqa: F401  (without the real library this folder is an error, and never a skip)
