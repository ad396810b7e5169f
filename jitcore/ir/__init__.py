"""Traces and what they are made of. Nothing here imports the rest of jitcore."""
