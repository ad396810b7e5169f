"""Records a call as a series of segments, with a boundary wherever one trace cannot go on.

A call's arguments enter, or the interpreted frames that an earlier segment has left. A recording leaves, whose epilogue
either returns the call's result or hands over the frames. A boundary is one instruction of the program, which
`runtime/segments.py` runs as plain Python before it looks for the next segment.

Start reading at `sites.py`, which defines positions. `following.py` tracks the frames that can be suspended, and
`recorder.py` decides where a segment ends. `handover.py` reads and rebuilds frames, and `obstacles.py` moves a boundary
if they cannot be rebuilt. `expansions.py` lets more frames be suspended, and `instructions.py` lists the instructions
that are boundaries in themselves. `branches.py` finds the branches that should be. `survey.py` finds out whether a
boundary runs tensor ops, and `layout_free.py` recognises the segments that need no lowering.
"""
