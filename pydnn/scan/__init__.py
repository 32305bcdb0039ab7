"""The scan primitive: a recurrent cell that the user writes as one step.

cell        a traced step with its names, at no particular size
desc        `ScanDesc`: the checks of what the user gives, and the call of the tracer
problem     what an implementation is told, and the tensors that it gets
ref, jit    the graph in NumPy, and on generated code
pd          the choice between them, and the queries
"""
