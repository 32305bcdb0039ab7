"""Models whose state goes from each call to the next.

states      a stream's state, in place
calls       calls that are like an earlier one, straight into native code
kinds       what streams of one kind share, and the kind that feeds outputs back
offline     a model over whole sequences, as graphs for some pulses
bundled     those graphs as an export
pulsed      their programs in this process
chunks      chunks of any length, on those programs
along       the kind that streams such a model
outputs     the choice of outputs, and the caller's buffers
stream      one stream
many        many in one call
"""
