"""Tracing: calling a user's step on stand-ins, which build its graph.

refusal             the error for a step that cannot be compiled, and the user's line
values, ufuncs      a node as the user sees it, reductions and elementwise work
shapes, products    views, joins and contractions, which keep the rows on axis 0 of each node
indexing, aliasing  indices, and writes in place
generators          whether a step draws random numbers
arrays, functions   NumPy's stand-in, and NumPy's spellings
step                from a NumPy function to a `Step`

All but the last three also serve PyTorch's front end.
"""
