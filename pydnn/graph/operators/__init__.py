"""The operator table, one file for each kind of node, with the functions that make the nodes."""
