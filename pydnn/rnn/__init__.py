"""The RNN primitive: descriptor, workspace, primitive descriptors, and two implementations."""
