"""Records a call as a series of segments, with a boundary wherever one trace cannot go on.

A call's arguments enter, or the interpreted frames that an earlier segment has left. A recording leaves, whose epilogue
either returns the call's result or hands over the frames. A boundary is one instruction of the program, which
`runtime/segments.py` runs as plain Python before it looks for the next segment.

Start reading at `sites.py`, which defines positions, and then `recorder.py`, which decides where a segment ends.
`handover.py` reads and rebuilds frames, `obstacles.py` moves a boundary if they cannot be rebuilt, and `survey.py` finds
out whether a boundary runs tensor ops.
"""
