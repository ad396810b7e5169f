"""Decides which sizes and Python numbers are dynamic, so that one cache entry serves many values of them.

What enters is each input tensor, input number and node of a recording, and the `ShapeProfile` of what the function's
earlier recordings saw. A size or number that has had another value before is dynamic. The program gets a run-time
number for it, and the prologue does not guard its value. What leaves is a `Variation` for each dynamic value of the
source trace, from which lowering makes symbolic sizes.

Start reading at `values.py`. `profile.py` holds the shape profile, `numbers.py` makes the run-time numbers, and
`expressions.py` lets the prologue compute them. `products.py` relates a cached function's sizes to its arguments.
"""
