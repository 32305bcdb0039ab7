"""`pydnn.torch.scan`: a step in PyTorch, traced on every call and run as the scan primitive.

trees               nests of tensors
loop                the plain loop, which is the meaning and the fallback
spellings, layers   PyTorch's functions on traced values, which `table` gathers
surroundings        the tensors that a step closes over
standins, recorder  stand-ins for tensors, and the memo that makes a second trace cheap
layout, tracing     from a call to a cell and its tensors
compiled            the primitive under autograd
unrolled            a cell in PyTorch's own operators, for second derivatives
entry               the choice among those
"""
