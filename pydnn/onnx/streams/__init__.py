"""Models whose state goes from each call to the next.

states      a stream's state, in place
calls       calls that are like an earlier one, straight into native code
kinds       what streams of one kind share, and the kind that feeds outputs back
offline     a model over whole sequences, as graphs for some pulses
pulsed      the programs of those graphs
bundled     those graphs as an export
along       the kind that streams such a model
stream      one stream, and many in one call
"""
