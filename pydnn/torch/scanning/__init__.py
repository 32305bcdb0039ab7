"""`pydnn.torch.scan`: a step in PyTorch, traced on every call and run as the scan primitive.

trees, overriding               nests of tensors, and calls that a function mode would not see
draws, composites               functions that are written in terms of PyTorch's others
handouts, tape, rows, loop      the plain loop, which is the meaning and the fallback
spellings, moves, layers, table PyTorch's functions on traced values
surroundings, modules, carrying the tensors and modules that a step closes over, and their state
standins, working_out, recorder stand-ins for tensors, and the memo that makes a second trace cheap
surrogates, branches            an `autograd.Function`, and an `if` on a value
layout, tracing                 from a call to a cell and its tensors
checked_tape, watching, history whether a new step is pure, and what is known of an old one
unrolled                        a cell in PyTorch's own operators, for second derivatives
reach, compiled                 the primitive under autograd
exporting                       a loop that exporters keep
entry                           the choice among those
"""
