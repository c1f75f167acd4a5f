"""A large model as boxes within boxes, for a person to look at in Netron.

`places` says which boxes each node belongs in, `boxes` keeps every level small, and `drawing`
writes the levels as local functions. The result has all of the nodes, but is not meant to run.
"""
