"""From a graph to a program, for a stated machine.

model       a whole model as an `Image`
graphs      any graph as commands: its passes, its steps, and their calls
pipeline    the passes
control, loops, scan_steps, systems     the steps that are no nests
scans/      the scheduler for recurrences
nests/      the scheduler for all else, and the passes that know the tile
emit/       the one emitter of loop bodies
"""
